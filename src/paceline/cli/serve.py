"""`paceline serve`."""

from paceline.cli import Invocation
from paceline.cli.flags import parse_with_engine
from paceline.server.args import ServerArgs


def serve(invocation: Invocation) -> None:
    args, engine_args = parse_with_engine(invocation, ServerArgs)
    from paceline.server import runner  # after the flags, so that --help is quick

    runner.serve(engine_args, args)
