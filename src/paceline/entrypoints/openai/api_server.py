"""The same as `paceline serve`."""

import runpy
import sys

if __name__ == "__main__":
    sys.argv.insert(1, "serve")
    runpy.run_module("paceline", run_name="__main__")
