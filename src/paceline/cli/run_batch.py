"""`paceline run-batch`."""

import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import MISSING, dataclass
from typing import TextIO

import uvloop
from msgspec.json import encode
from tqdm import tqdm

from paceline.api.async_llm import AsyncLLM
from paceline.cli import Invocation
from paceline.cli.flags import parse_with_engine
from paceline.cli.text_files import empty, open_output, open_text
from paceline.exceptions import ConfigError
from paceline.server import batch
from paceline.server.args import ServiceArgs, option
from paceline.server.limits import MAX_BODY_BYTES
from paceline.server.service import Service

logger = logging.getLogger(__name__)


@dataclass(kw_only=True)
class BatchOptions(ServiceArgs):
    input_file: str = option(MISSING, "Requests, one JSON object a line.", also=("-i",))
    output_file: str = option(MISSING, "Results, written as each is ready.", also=("-o",))


def run_batch(invocation: Invocation) -> None:
    options, engine_args = parse_with_engine(invocation, BatchOptions)
    failures = total = 0

    def write(result: batch.BatchResult) -> None:
        nonlocal failures, total
        output.write(encode(result) + b"\n")
        output.flush()
        progress.update()
        total += 1
        failures += result.error is not None

    with ExitStack() as cleanup:
        requests = cleanup.enter_context(open_text(options.input_file))
        output = cleanup.enter_context(open_output(options.output_file))
        if os.path.isfile(options.input_file) and os.path.sameopenfile(
            requests.fileno(), output.fileno()
        ):
            raise ConfigError("The output file is the input file. Choose another name for -o.")
        engine = AsyncLLM.from_engine_args(engine_args)
        cleanup.callback(engine.shutdown)
        empty(output)
        progress = cleanup.enter_context(tqdm(unit=" requests", disable=None))
        uvloop.run(batch.run_batch(Service(engine, options), _numbered_lines(requests), write))
    level = logging.WARNING if failures else logging.INFO
    logger.log(level, "Wrote %d results to %s; %d failed.", total, options.output_file, failures)


def _numbered_lines(file: TextIO) -> Iterator[tuple[int, bytes]]:
    """Blank lines are skipped. Of a line over the limit, only enough is kept to refuse it."""
    for number, line in enumerate(iter(lambda: file.readline(MAX_BODY_BYTES + 1), ""), 1):
        rest = line
        while rest and not rest.endswith("\n"):
            rest = file.readline(MAX_BODY_BYTES)
        if line.strip():
            yield number, line.encode(errors="surrogateescape")
