"""`paceline run`."""

import argparse
import os
import runpy
import signal
import sys

from paceline.cli import Invocation
from paceline.compat.redirect import our_name, redirect_vllm


def run(invocation: Invocation) -> None:
    parser = argparse.ArgumentParser(prog=invocation.prog, description=invocation.summary)
    parser.add_argument("-m", action="store_true", help="Run a module by name, as python -m does.")
    parser.add_argument("script", help="A Python file, or with -m a module.")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="The script's own.")
    args = parser.parse_args(invocation.argv)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # as the script would find it
    redirect_vllm()
    sys.argv = [args.script, *args.arguments]
    sys.path.insert(0, os.getcwd() if args.m else os.path.dirname(os.path.abspath(args.script)))
    if not args.m:
        os.stat(args.script)  # a missing file is the command's error, and needs no traceback
    try:
        if args.m:
            runpy.run_module(our_name(args.script), run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(args.script, run_name="__main__")
    except Exception:  # `main` would cut some down to one line, which hides where they came from
        sys.excepthook(*sys.exc_info())
        raise SystemExit(1) from None
