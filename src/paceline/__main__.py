"""`python -m paceline` is the `paceline` command."""

import sys

from paceline.cli import main

if __name__ == "__main__":
    status = main()
    # If a stop signal lands inside an `exec`, as when an import defines a dataclass, CPython takes
    # it for unhandled and ends `python -m` by SIGINT. The next `exec` clears that mark.
    exec("")
    sys.exit(status)
