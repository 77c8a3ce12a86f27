"""The same as `paceline run-batch`."""

import runpy
import sys

if __name__ == "__main__":
    sys.argv.insert(1, "run-batch")
    runpy.run_module("paceline", run_name="__main__")
