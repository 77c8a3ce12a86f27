"""`paceline run-batch`."""

import hashlib
import json
import logging
import os
import shutil
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import MISSING, dataclass, fields, replace
from typing import IO, Any

import msgspec
import uvloop
from tqdm import tqdm

from paceline.api.async_llm import AsyncLLM
from paceline.cli import Invocation
from paceline.cli.batch_output import BatchOutput, result_id
from paceline.cli.flags import parse_with_engine
from paceline.cli.text_files import open_text
from paceline.config import EngineArgs
from paceline.config.args import RUNNING_OPTIONS
from paceline.config.checkpoint_files import content_digest, take_fingerprint
from paceline.config.commits import pin_commits
from paceline.exceptions import ConfigError, ModelChangedError, ModelLoadError, PacelineError
from paceline.lora.files import locate, open_adapter
from paceline.server import batch
from paceline.server.args import ServiceArgs, option
from paceline.server.body import decode_object
from paceline.server.errors import ApiError
from paceline.server.limits import MAX_BODY_BYTES
from paceline.server.service import Service

logger = logging.getLogger(__name__)

_LOG_INTERVAL_S = 10
_SPECULATION = ("speculative_config", "spec_method", "spec_model", "spec_tokens")
# Options that only say where and how fast a model runs, or that name files which are digested
# anyway. A run may resume with other values of these. Any other option counts as part of the model.
_NOT_THE_MODEL = (
    *("model", "revision", "download_dir", "served_model_name", "lora_modules"),
    *RUNNING_OPTIONS,
    *_SPECULATION,
    *("platform", "attention_backend", "block_size", "enable_prefix_caching", "max_lora_rank"),
    *("tensor_parallel_size", "pipeline_parallel_size", "enable_expert_parallel"),
    *("all2all_backend", "enable_log_requests", "max_log_len"),
    *("input_file", "output_file", "overwrite"),
)


@dataclass(kw_only=True)
class BatchOptions(ServiceArgs):
    input_file: str = option(MISSING, "Requests, one JSON object a line.", also=("-i",))
    output_file: str = option(
        MISSING, "Results, in the input's order. An earlier run's are resumed.", also=("-o",)
    )
    overwrite: bool = option(False, "Discard whatever the output file holds, and start again.")


def run_batch(invocation: Invocation) -> None:
    options, engine_args = parse_with_engine(invocation, BatchOptions)
    with ExitStack() as cleanup:
        requests = _open_requests(options, cleanup)
        pin_commits(engine_args)
        keys = _Keys(options, engine_args)
        line_keys = [keys.of(line) for _, line in _numbered_lines(requests)]
        wanted, places = Counter(line_keys), dict[str, int]()
        if not wanted:
            raise ConfigError(f"{options.input_file} holds no requests.")
        if options.overwrite and not keys.saw_request:
            raise ConfigError(
                f"No line of {options.input_file} is a request with a url and a body, so "
                f"{options.output_file} is left as it is. Check that -i and -o are not swapped."
            )
        output = BatchOutput(options.output_file, wanted, options.overwrite)
        cleanup.callback(output.close)
        total, num_kept = wanted.total(), output.kept.total()
        if num_kept:
            logger.info("%s has %d of the %d results already.", output.path, num_kept, total)
        if num_kept == total:
            output.begin()
            output.put_in_order(line_keys, places)
            return
        engine = cleanup.enter_context(AsyncLLM(_reseeded(engine_args, output.kept)))
        service = Service(engine, options)

        async def answer() -> int:
            await service.load_adapters()
            if _Keys(options, engine_args) != keys:
                raise ModelChangedError("The model's files changed while it was loading.")
            output.begin()
            with closing(_Progress(total, num_kept)) as progress:

                def write(result: batch.BatchResult) -> None:
                    output.write(result)
                    progress.add(result)

                lines = _lines_to_run(requests, keys, output.kept, places)
                await batch.run_batch(service, lines, write)
            return progress.num_failed

        num_failed = uvloop.run(answer())
        output.put_in_order(line_keys, places)
    summary = f"Wrote {total - num_kept} results to {output.path}; {num_failed} failed."
    if num_failed == total:
        raise PacelineError(f"No line succeeded. {summary}")
    logger.log(logging.WARNING if num_failed else logging.INFO, "%s", summary)


class _Keys:
    """Gives each line a digest of all that its result depends on."""

    def __init__(self, options: BatchOptions, args: EngineArgs) -> None:
        self.saw_request = False
        self._adapters = {}
        for name, path in options.adapter_paths(args).items():
            try:
                adapter = locate(name, open_adapter(path, None, args.download_dir))
                self._adapters[name] = adapter.version
            except ModelLoadError as error:
                raise ModelLoadError(f"The adapter {name!r} cannot be loaded. {error}") from None
        no_drafter: dict[str, Any] = dict.fromkeys(_SPECULATION)
        files = take_fingerprint(replace(args, **no_drafter))
        for named in (args.chat_template, f"{args.generation_config}/generation_config.json"):
            if named and os.path.isfile(path := os.path.expanduser(named)):
                files[named] = content_digest(path)
        model = json.dumps([files, _settings(args), _settings(options)], sort_keys=True)
        self._model = hashlib.sha256(model.encode()).digest()

    def __eq__(self, other: Any) -> bool:
        return bool((self._model, self._adapters) == (other._model, other._adapters))

    def of(self, line: bytes) -> str:
        adapter = ""
        with suppress(ApiError):  # the line will fail, with this error, when it is run
            request = decode_object(line)
            line = msgspec.json.encode(request)  # so that its spacing does not count
            if isinstance(body := request.get("body"), dict):
                self.saw_request |= "url" in request
                adapter = self._adapters.get(str(body.get("model")), "")
        return hashlib.sha256(self._model + adapter.encode() + line).hexdigest()[:32]


class _Progress:
    """A bar at a terminal, and otherwise a line in the log from time to time."""

    def __init__(self, total: int, num_kept: int) -> None:
        self.num_failed = 0
        self._total, self._num_kept, self._num_done = total, num_kept, num_kept
        self._bar = tqdm(total=total, initial=num_kept, unit=" requests", disable=None)
        self._started = self._logged = time.monotonic()
        logger.info("Answering %d of %d requests.", total - num_kept, total)

    def add(self, result: batch.BatchResult) -> None:
        self._num_done += 1
        self.num_failed += result.error is not None
        self._bar.update()
        if self._bar.disable and (now := time.monotonic()) - self._logged >= _LOG_INTERVAL_S:
            self._logged, done, total = now, self._num_done, self._total
            left_s = (now - self._started) / (done - self._num_kept) * (total - done)
            logger.info("%d of %d done, about %s left.", done, total, tqdm.format_interval(left_s))

    def close(self) -> None:
        self._bar.close()


def _settings(options: Any) -> dict[str, str]:
    """Defaults are left out, so that a release with more options can resume an older one's file."""
    values = {f.name: v for f in fields(options) if (v := getattr(options, f.name)) != f.default}
    return {name: repr(value) for name, value in values.items() if name not in _NOT_THE_MODEL}


def _reseeded(args: EngineArgs, kept: Counter[str]) -> EngineArgs:
    """From the same seed, the remaining requests would repeat the draws of those that were kept."""
    if args.seed is None or not kept:
        return args
    digest = hashlib.sha256(repr((args.seed, sorted(kept.items()))).encode()).digest()
    return replace(args, seed=int.from_bytes(digest[:7]))


def _open_requests(options: BatchOptions, cleanup: ExitStack) -> IO[str]:
    """The input, which is read twice. A pipe is first copied to a temporary file."""
    file: IO[str] = cleanup.enter_context(open_text(options.input_file))
    paths = options.input_file, options.output_file
    if all(map(os.path.isfile, paths)) and os.path.samefile(*paths):
        raise ConfigError("The output file is the input file. Choose another name for -o.")
    if file.seekable():
        return file
    copy = cleanup.enter_context(
        tempfile.TemporaryFile("w+", encoding="utf-8", errors="surrogateescape")  # noqa: SIM115
    )
    shutil.copyfileobj(file, copy)
    return copy


def _lines_to_run(
    file: IO[str], keys: _Keys, kept: Counter[str], places: dict[str, int]
) -> Iterator[batch.BatchLine]:
    """Notes in `places`, by each result's id, which of the requests it answers."""
    to_skip = kept.copy()
    for place, (number, line) in enumerate(_numbered_lines(file)):
        if to_skip[key := keys.of(line)]:
            to_skip[key] -= 1
        else:
            places[name := result_id(key)] = place
            yield batch.BatchLine(number, line, name)


def _numbered_lines(file: IO[str]) -> Iterator[tuple[int, bytes]]:
    """Blank lines are skipped. Of a line over the limit, only enough is kept to refuse it."""
    file.seek(0)
    for number, line in enumerate(iter(lambda: file.readline(MAX_BODY_BYTES + 1), ""), 1):
        rest = line
        while rest and not rest.endswith("\n"):
            rest = file.readline(MAX_BODY_BYTES)
        if line.strip() or len(line) > MAX_BODY_BYTES:
            yield number, line.encode(errors="surrogateescape")
