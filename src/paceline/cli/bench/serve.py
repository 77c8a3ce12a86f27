"""`paceline bench serve`."""

import asyncio
import logging
import math
import os
import random
import sys
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from typing import Any, Literal

import uvloop
from tqdm import tqdm

from paceline.cli import Invocation
from paceline.cli.bench.report import check_writable, report
from paceline.cli.bench.timings import METRICS, Timing, details, summarize
from paceline.cli.bench.workload import Work, Workload, require_at_least
from paceline.cli.client import Client, ServerError, chunk_reasoning, chunk_text
from paceline.cli.flags import parse
from paceline.exceptions import ConfigError
from paceline.server.args import option
from paceline.server.fields import given
from paceline.text.auto import get_tokenizer
from paceline.text.tokenizer import Tokenizer
from paceline.version import __version__

logger = logging.getLogger(__name__)

_SAMPLING = (
    *("temperature", "top_p", "top_k", "min_p", "logprobs", "chat_template_kwargs"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty"),
)
_NOT_SAVED = ("api_key", "header", "base_url")  # each can hold a secret


@dataclass(kw_only=True)
class ServeOptions(Workload):
    base_url: str | None = option(None, "The server's URL, without /v1. Or give --host and --port.")
    host: str = option("127.0.0.1", "The server's address.")
    port: int = option(8000, "The server's port.")
    api_key: str | None = option(None, "The server's API key.", env=("OPENAI_API_KEY",))
    header: Sequence[str] = option((), "Headers for each request, as NAME=VALUE.")
    ready_check_timeout_sec: int = option(0, "Seconds to wait for the server to list a model.")
    backend: Literal["openai", "openai-chat", "vllm"] = option(
        "openai", "openai-chat sends chat completions, and the others completions."
    )
    endpoint: str | None = option(None, "The route. Default: the backend's usual one.")
    model: str | None = option(None, "Default: the first model that the server lists.")
    served_model_name: str | None = option(None, "The name to send. Default: --model.")
    tokenizer: str | None = option(None, "What prompts are made with. Default: the model's.")
    tokenizer_mode: Literal["auto", "hf", "mistral"] = option("auto", "As for the engine.")
    trust_remote_code: bool = option(False, "It has no effect: a tokenizer's own code is not run.")
    request_rate: float = option(math.inf, "Mean requests a second. inf sends all at once.")
    burstiness: float = option(1.0, "1 is Poisson arrivals; less is burstier, more is steadier.")
    max_concurrency: int | None = option(None, "Most requests open at once.")
    num_warmups: int = option(0, "Requests to send first, untimed.")
    ignore_eos: bool | None = option(
        None, "Ask for each output's full length. Default: on for the random data set."
    )
    temperature: float | None = option(None, "Default: the server's.")
    top_p: float | None = option(None, "Default: the server's.")
    top_k: int | None = option(None, "Default: the server's.")
    min_p: float | None = option(None, "Default: the server's.")
    frequency_penalty: float | None = option(None, "Default: the server's.")
    presence_penalty: float | None = option(None, "Default: the server's.")
    repetition_penalty: float | None = option(None, "Default: the server's.")
    logprobs: int | None = option(None, "Logprobs for each token of a completion.")
    chat_template_kwargs: Mapping[str, Any] | None = option(None, "Sent with each chat.")
    extra_body: Mapping[str, Any] | None = option(None, "Fields to add to each request.")
    seed: int = option(0, "Seeds the prompts and the arrivals.")
    disable_tqdm: bool = option(False, "Show no progress bar.")
    percentile_metrics: str = option(",".join(METRICS), "The latencies to report.")
    metric_percentiles: str = option("99", "The percentiles to report, as in 50,90,99.")
    goodput: Sequence[str] = option((), "Goals in ms, as in ttft:200 tpot:20 e2el:5000.")
    save_result: bool = option(False, "Save the figures as JSON.")
    save_detailed: bool = option(False, "With them, save each request's times and text.")
    metadata: Sequence[str] = option((), "With them, save these, each as KEY=VALUE.")
    label: str | None = option(None, "A name for the run. Default: the backend's.")
    result_dir: str | None = option(None, "The folder to save in, which is made if need be.")
    result_filename: str | None = option(None, "Where to save them. Default: named by the time.")

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(1, self, "max_concurrency")
        require_at_least(0, self, "num_warmups")
        if not (self.request_rate > 0 and 0 < self.burstiness < math.inf):
            raise ConfigError("--request-rate and --burstiness must be above 0.")
        try:
            self.percentiles = [float(rank) for rank in self.metric_percentiles.split(",")]
            self.goals_ms = {name: float(ms) for name, ms in (g.split(":") for g in self.goodput)}
            if not all(0 <= rank <= 100 for rank in self.percentiles):
                raise ValueError
            if not self.goals_ms.keys() <= {"ttft", "tpot", "e2el"}:
                raise ValueError
        except ValueError:
            raise ConfigError(
                "--metric-percentiles takes the form 50,90,99, and --goodput the form "
                "ttft:200 tpot:20 e2el:5000."
            ) from None
        self.is_chat = self.backend == "openai-chat" or "chat/" in (self.endpoint or "")
        if self.is_chat and self.logprobs is not None:
            raise ConfigError("--logprobs is for completions. For chats, use --extra-body.")
        self.path = self.endpoint or ("/v1/chat/completions" if self.is_chat else "/v1/completions")
        self.metrics = self.percentile_metrics.split(",")
        if not set(self.metrics) <= set(METRICS):
            raise ConfigError(f"--percentile-metrics takes some of {','.join(METRICS)}.")
        self.headers, self.notes = (
            _pairs("--header", self.header),
            _pairs("--metadata", self.metadata),
        )
        if self.ignore_eos is None:
            self.ignore_eos = self.dataset_name == "random"
        self.skip_chat_template |= self.is_chat  # the server applies it
        self.date = time.strftime("%Y%m%d-%H%M%S")
        if self.save_result and not self.result_filename:
            self.result_filename = f"{self.label or 'bench-serve'}-{self.date}.json"

    def description(self, model: str, tokenizer: str) -> dict[str, Any]:
        """What is saved beside the figures. JSON has no infinity, so that rate is text."""
        settings = {one.name: getattr(self, one.name) for one in fields(self)}
        settings["request_rate"] = self.request_rate if self.request_rate < math.inf else "inf"
        first = ("backend", "label", "num_prompts", "request_rate", "burstiness", "max_concurrency")
        return {
            "date": self.date,
            "model_id": model,
            "tokenizer_id": tokenizer,
            "endpoint_type": self.backend,
            **{name: settings[name] for name in first},
            "paceline_version": __version__,
            "settings": {k: value for k, value in settings.items() if k not in _NOT_SAVED},
            **self.notes,
        }


def _pairs(flag: str, words: Sequence[str]) -> dict[str, str]:
    parts = [word.partition("=") for word in words]
    if not all(name.strip() and sign and (name + text).isprintable() for name, sign, text in parts):
        raise ConfigError(f"{flag} takes words of the form NAME=VALUE.")
    return {name.strip(): text.strip() for name, _, text in parts}


def bench_serve(invocation: Invocation) -> None:
    options = parse(invocation, ServeOptions)
    if (path := options.result_filename) and options.result_dir:
        os.makedirs(options.result_dir, exist_ok=True)
        path = os.path.join(options.result_dir, path)
    check_writable(path)
    saved, timings, duration = uvloop.run(_measure(options))
    errors = Counter(timing.error for timing in timings if timing.error)
    if errors.total() == len(timings):
        raise ServerError(f"Every request failed. {timings[0].error}")
    for error, count in errors.most_common(3):
        logger.warning("%d requests failed: %s", count, error)
    figures = summarize(timings, duration, options.percentiles, options.goals_ms, options.metrics)
    report(figures, path, saved | details(timings) if options.save_detailed else saved)


async def _wait_until_ready(client: Client, seconds: float) -> None:
    with suppress(TimeoutError):  # the next request will say what is wrong
        async with asyncio.timeout(seconds):
            while True:
                with suppress(ServerError):
                    await client.first_model("/v1/models")
                    return
                await asyncio.sleep(1)


async def _measure(options: ServeOptions) -> tuple[dict[str, Any], list[Timing], float]:
    host = f"[{options.host}]" if ":" in options.host else options.host
    client = Client(
        options.base_url or f"http://{host}:{options.port}", options.api_key, options.headers
    )
    if options.ready_check_timeout_sec > 0:
        await _wait_until_ready(client, options.ready_check_timeout_sec)
    card = {"id": options.model} if options.model else await client.first_model("/v1/models")
    source = options.tokenizer or card.get("root") or str(card["id"])
    tokenizer = get_tokenizer(source, tokenizer_mode=options.tokenizer_mode)
    sender = _Sender(client, tokenizer, options, options.served_model_name or str(card["id"]))
    if options.num_warmups:  # with prompts of their own, which the timed ones cannot find cached
        warmups = replace(options, num_prompts=options.num_warmups)
        await sender.send_all(warmups.draw(tokenizer, len(tokenizer), options.seed + 1))
    measured = await sender.send_all(options.draw(tokenizer, len(tokenizer), options.seed))
    return options.description(str(card["id"]), source), *measured


class _Sender:
    def __init__(
        self, client: Client, tokenizer: Tokenizer, options: ServeOptions, model: str
    ) -> None:
        self._client = client
        self._tokenizer = tokenizer
        self._options = options
        self._model = model
        self._slots = asyncio.Semaphore(options.max_concurrency or sys.maxsize)

    async def send_all(self, requests: list[Work]) -> tuple[list[Timing], float]:
        options, rng = self._options, random.Random(self._options.seed)
        bodies = [self._body(work) for work in requests]
        tasks = []
        is_hidden = options.disable_tqdm or None  # None: unless there is a terminal
        with tqdm(
            total=len(requests), unit=" requests", disable=is_hidden, leave=False
        ) as progress:
            start = due = time.perf_counter()
            for work, body in zip(requests, bodies, strict=True):
                await asyncio.sleep(due - time.perf_counter())
                tasks.append(asyncio.create_task(self._send(work, body)))
                tasks[-1].add_done_callback(lambda _: progress.update())
                gap = rng.gammavariate(options.burstiness, 1 / options.burstiness)
                due += gap / options.request_rate
            timings = await asyncio.gather(*tasks)
            return timings, time.perf_counter() - start

    def _body(self, work: Work) -> dict[str, Any]:
        options, text = self._options, work.text or prompt_text(self._tokenizer, work.token_ids)
        body = given(
            model=self._model,
            messages=[{"role": "user", "content": text}] if options.is_chat else None,
            prompt=None if options.is_chat else text,
            max_tokens=work.output_len,
            ignore_eos=options.ignore_eos or None,
            stream=True,
            stream_options={"include_usage": True},
            **{name: getattr(options, name) for name in _SAMPLING},
        )
        return body | dict(options.extra_body or {})

    async def _send(self, work: Work, body: dict[str, Any]) -> Timing:
        text = ""
        usage: dict[str, int] = {}
        async with self._slots:
            timing = Timing(time.perf_counter())
            try:
                async for event in self._client.events(self._options.path, body):
                    if _carries_tokens(event):
                        timing.chunk_times.append(time.perf_counter())
                        text += chunk_reasoning(event) + chunk_text(event)
                    usage = event.get("usage") or usage
            except ServerError as error:
                timing.error = str(error)
        if not timing.chunk_times:
            timing.error = timing.error or "The server's reply was not a stream of tokens."
        timing.text = text
        timing.input_tokens = usage.get("prompt_tokens", len(work.token_ids))
        timing.output_tokens = usage.get("completion_tokens") or len(
            self._tokenizer.encode(text, False)
        )
        return timing


def prompt_text(tokenizer: Tokenizer, token_ids: list[int]) -> str:
    """Text of as many tokens. Random tokens merge and split when their text is read again."""
    ids = token_ids
    for _ in range(10):
        text = tokenizer.decode(ids)
        ids = tokenizer.encode(text, add_special_tokens=False)
        if len(ids) == len(token_ids):
            break
        ids = (ids + token_ids[::-1])[: len(token_ids)]
    return text


def _carries_tokens(event: dict[str, Any]) -> bool:
    """A chat's opening chunk, with a role and no text, may be sent before any token exists."""
    if not event.get("choices"):
        return False
    delta = event["choices"][0].get("delta") or {}
    return bool(chunk_text(event) or chunk_reasoning(event)) or not delta.get("role")
