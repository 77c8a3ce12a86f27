"""`paceline bench latency` and `paceline bench throughput`."""

import random
import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from tqdm import trange

from paceline.api.llm import LLM
from paceline.cli import Invocation
from paceline.cli.bench.report import check_writable, report
from paceline.cli.bench.workload import Work, Workload, ordinary_tokens, require_at_least
from paceline.cli.flags import parse_with_engine
from paceline.config import EngineArgs
from paceline.exceptions import ConfigError
from paceline.inputs import TokensPrompt
from paceline.sampling_params import SamplingParams
from paceline.server.args import option

_PERCENTILES = (10, 25, 50, 75, 90, 99)


@dataclass(kw_only=True)
class RunOptions:
    n: int = option(1, "Samples for each prompt.")
    temperature: float = option(1.0, "0 is greedy.")
    disable_detokenize: bool = option(False, "Leave the making of text out of the time.")
    output_json: str | None = option(None, "Save the figures in this file.")


@dataclass(kw_only=True)
class LatencyOptions(RunOptions):
    input_len: int = option(32, "Tokens in each prompt.")
    output_len: int = option(128, "Tokens in each output.")
    batch_size: int = option(8, "Prompts in the batch.")
    num_iters_warmup: int = option(10, "Batches to run first, untimed.")
    num_iters: int = option(30, "Batches to time.")

    def __post_init__(self) -> None:
        require_at_least(1, self, "input_len", "output_len", "batch_size", "num_iters")
        require_at_least(0, self, "num_iters_warmup")


@dataclass(kw_only=True)
class ThroughputOptions(RunOptions, Workload):
    pass


def latency(invocation: Invocation) -> None:
    options, engine_args = parse_with_engine(invocation, LatencyOptions)
    rng = random.Random(engine_args.seed or 0)
    times = []
    with _load(engine_args, options) as llm:
        tokens = ordinary_tokens(llm.llm_engine.tokenizer, llm.llm_engine.vocab_size)
        for _ in trange(options.num_iters_warmup + options.num_iters, disable=None, leave=False):
            batch = [  # new prompts each time, so that the prefix cache saves nothing
                Work(rng.choices(tokens, k=options.input_len), options.output_len)
                for _ in range(options.batch_size)
            ]
            times.append(_run(llm, batch, options, show_progress=False)[0])
    times = times[options.num_iters_warmup :]
    percentiles = dict(zip(_PERCENTILES, np.percentile(times, _PERCENTILES).tolist(), strict=True))
    figures = {"avg_latency": float(np.mean(times)), "latencies": times, "percentiles": percentiles}
    figures |= {f"p{rank}_latency": seconds for rank, seconds in percentiles.items()}
    report(figures, options.output_json)


def throughput(invocation: Invocation) -> None:
    options, engine_args = parse_with_engine(invocation, ThroughputOptions)
    with _load(engine_args, options) as llm:
        engine = llm.llm_engine
        requests = options.draw(engine.tokenizer, engine.vocab_size, engine_args.seed or 0)
        seconds, output_tokens = _run(llm, requests, options, show_progress=True)
    total_tokens = output_tokens + sum(len(work.token_ids) for work in requests)
    figures = {
        "elapsed_time": seconds,
        "num_requests": len(requests),
        "total_num_tokens": total_tokens,
        "total_output_tokens": output_tokens,
        "requests_per_second": len(requests) / seconds,
        "tokens_per_second": total_tokens / seconds,
        "output_tokens_per_second": output_tokens / seconds,
    }
    report(figures, options.output_json)


def _load(engine_args: EngineArgs, options: RunOptions) -> LLM:
    check_writable(options.output_json)
    _params(options, 1)  # a bad value is reported before the model loads
    engine_args.disable_log_stats = True
    return LLM(**vars(engine_args))


def _params(options: RunOptions, output_len: int) -> SamplingParams:
    return SamplingParams(
        n=options.n,
        temperature=options.temperature,
        max_tokens=output_len,
        ignore_eos=True,
        detokenize=not options.disable_detokenize,
    )


def _run(
    llm: LLM, requests: Sequence[Work], options: RunOptions, *, show_progress: bool
) -> tuple[float, int]:
    """The seconds taken and the tokens generated."""
    longest = max(len(work.token_ids) + work.output_len for work in requests)
    if longest > (context := llm.llm_engine.info.max_model_len):
        raise ConfigError(
            f"A request needs {longest} tokens and the context holds {context}. "
            "Lower --input-len or --output-len."
        )
    prompts = [TokensPrompt(prompt_token_ids=work.token_ids) for work in requests]
    params = [_params(options, work.output_len) for work in requests]
    start = time.perf_counter()
    results = llm.generate(prompts, params, use_tqdm=show_progress)
    seconds = time.perf_counter() - start
    return seconds, sum(len(output.token_ids) for result in results for output in result.outputs)
