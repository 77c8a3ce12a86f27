"""`paceline serve`."""

import os

from paceline.cli import Invocation
from paceline.cli.flags import parse_with_models
from paceline.exceptions import ConfigError
from paceline.server.args import PER_MODEL, ServerArgs


def serve(invocation: Invocation) -> None:
    args, models, total_share = parse_with_models(invocation, ServerArgs, PER_MODEL)
    if not args.api_key and os.environ.get("PACELINE_API_KEY") == "":  # as a mistyped $NAME gives
        raise ConfigError("PACELINE_API_KEY is empty. Give a key, or unset it to serve openly.")
    from paceline.server import runner  # after the flags, so that --help is quick

    runner.serve(args, models, total_share)
