"""The `paceline` command. A subcommand's module is imported only when it runs."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from types import FrameType
from typing import NamedTuple

from paceline.console.loading_bar import end_line
from paceline.exceptions import PacelineError
from paceline.version import __version__


class Invocation(NamedTuple):
    """A subcommand as it was called."""

    prog: str
    summary: str
    argv: list[str]


_COMMANDS = {
    "serve": ("serve:serve", "Serve a model over OpenAI's and Anthropic's HTTP APIs."),
    "generate": ("generate:generate", "Load a model and continue one prompt."),
    "chat": ("chat:chat", "Chat with a running server."),
    "complete": ("chat:complete", "Have a running server continue prompts."),
    "transcribe": ("transcribe:transcribe", "Load a Whisper model and transcribe a recording."),
    "run-batch": ("run_batch:run_batch", "Load a model and answer an OpenAI batch file."),
    "run": ("run:run", "Run a Python script, with paceline in the place of vllm."),
    "doctor": ("doctor:doctor", "Describe this machine's hardware, and check it."),
    "bench latency": ("bench.offline:latency", "Time one batch of requests, offline."),
    "bench throughput": ("bench.offline:throughput", "Measure tokens a second, offline."),
    "bench serve": ("bench.serve:bench_serve", "Measure a running OpenAI-style server."),
}


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    name_length = 2 if words[:1] == ["bench"] else 1
    name = " ".join(words[:name_length]).replace("_", "-")
    if name not in _COMMANDS:
        return _explain_commands(words)
    target, summary = _COMMANDS[name]
    module, function = target.split(":")
    stop = _StopSignals()
    try:
        run = getattr(import_module(f"paceline.cli.{module}"), function)
        run(Invocation(f"paceline {name}", summary, words[name_length:]))
    except KeyboardInterrupt:
        end_line()
        return 128 + stop.signal
    except BrokenPipeError:  # as in `paceline generate ... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (PacelineError, OSError) as error:
        print(f"paceline {name}: error: {error}", file=sys.stderr)
        return 1
    return 0


class _StopSignals:
    """Makes SIGTERM unwind the program as Ctrl-C does, so that engines are shut down."""

    def __init__(self) -> None:
        self.signal = signal.SIGINT
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGTERM, self._terminate)

    def _terminate(self, number: int, frame: FrameType | None) -> None:
        self.signal = signal.SIGTERM
        signal.raise_signal(signal.SIGINT)  # a running event loop has its own handler for this


def _explain_commands(words: list[str]) -> int:
    listing = "\n".join(f"  {name:18}{summary}" for name, (_, summary) in _COMMANDS.items())
    parser = argparse.ArgumentParser(
        prog="paceline",
        usage="paceline COMMAND [ARGUMENTS]",
        description=f"A fast LLM inference and serving engine.\n\ncommands:\n{listing}",
        epilog="`paceline COMMAND --help` lists a command's arguments.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("-v", "--version", action="version", version=__version__)
    parser.parse_known_args(words)
    if words:
        parser.error(f"{' '.join(words[:2])!r} is not a command. Use {', '.join(_COMMANDS)}.")
    parser.print_help()
    return 0
