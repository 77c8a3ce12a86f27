"""Times a step with drafts against a plain step, drafting included, on a shape with random weights.

Random weights say nothing of how many drafts would hold. So this gives a step's cost, and the
speed-up that is calculated from it for a number of tokens a step that you state.
"""

import argparse
import json
import random
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.compare.models import Model, find_model
from paceline import LLM, SamplingParams
from paceline.sampling_params import RequestOutputKind

_LENGTHS = {"mtp": 3, "dflash": 15}  # a DFlash block has the last token and these drafts
_DFLASH_LAYERS = 5


def write_dflash_head(target: Model, folder: Path) -> str:
    """Five Qwen3 blocks of the target's sizes, which read five of its layers."""
    kept = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
    config = {name: target.config[name] for name in (*kept, "vocab_size")}
    last = target.config["num_hidden_layers"] - 2
    layers = [last * (index + 1) // _DFLASH_LAYERS for index in range(_DFLASH_LAYERS)]
    config |= {
        "architectures": ["DFlashDraftModel"],
        "model_type": "qwen3",
        "num_hidden_layers": _DFLASH_LAYERS,
        "max_position_embeddings": target.context,
        "block_size": 1 + _LENGTHS["dflash"],
        "dflash_config": {"mask_token_id": 0, "target_layer_ids": layers},
    }
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


def step_seconds(llm: LLM, count: int, args: argparse.Namespace, vocab_size: int) -> float:
    """The median of several runs of steps, in all of which `count` requests decode."""
    engine, rng = llm.llm_engine, random.Random(count)
    names = [str(number) for number in range(count)]
    params = SamplingParams(max_tokens=None, ignore_eos=True, output_kind=RequestOutputKind.DELTA)
    for name in names:
        prompt = [rng.randrange(vocab_size) for _ in range(args.context)]
        engine.add_request(name, {"prompt_token_ids": prompt}, params)
    started: set[str] = set()
    while len(started) < count:
        started.update(output.request_id for output in engine.step())
    times = []
    for _ in range(1 + args.rounds):  # the first records graphs
        start = time.perf_counter()
        for _ in range(args.steps):
            engine.step()
        times.append((time.perf_counter() - start) / args.steps)
    stats = engine.stats
    if stats.num_running != count or stats.num_preemptions:
        raise SystemExit(f"The cache or the context cannot hold {count} such requests.")
    engine.abort_request(names)
    return median(times[1:])


def measure(model: Model, speculation: dict[str, Any], args: argparse.Namespace) -> list[float]:
    options = model.options | {"max_num_seqs": max(args.requests)} | args.options
    with LLM(speculative_config=speculation, **options) as llm:
        if plain_ops := llm.llm_engine.info.plain_ops:
            raise SystemExit(f"These ops have no kernel here: {', '.join(plain_ops)}.")
        return [step_seconds(llm, n, args, model.config["vocab_size"]) for n in args.requests]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", help="from benchmarks/compare/shapes.toml")
    parser.add_argument("method", choices=_LENGTHS)
    parser.add_argument("--layers", type=int, help="cut the shape to so many")
    parser.add_argument("--requests", type=int, nargs="+", default=[1, 8, 32])
    parser.add_argument("--context", type=int, default=512, help="tokens in each prompt")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tokens-a-step", type=float, help="such as a published figure")
    parser.add_argument("--options", type=json.loads, default={}, help="for LLM, as JSON")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        model = find_model(args.shape, Path(scratch), args.layers)
        drafts = {"method": args.method, "adaptive": False}
        drafts["num_speculative_tokens"] = _LENGTHS[args.method]
        if args.method == "dflash":
            drafts["model"] = write_dflash_head(model, Path(scratch))
        plain, drafting = (measure(model, one, args) for one in ({"method": "none"}, drafts))
    for count, without, with_drafts in zip(args.requests, plain, drafting, strict=True):
        cost = with_drafts / without
        gain = (
            f", calculated speed-up {args.tokens_a_step / cost:.2f}x" if args.tokens_a_step else ""
        )
        times = f"plain {1e3 * without:.2f} ms, {args.method} {1e3 * with_drafts:.2f} ms"
        print(f"{model.name}, {count} requests: {times}, cost {cost:.2f}x{gain}")


if __name__ == "__main__":
    main()
