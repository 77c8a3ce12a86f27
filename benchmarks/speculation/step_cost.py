"""Times a step with drafts against a plain step, drafting included, on a shape with random weights.

Random weights say nothing of how many drafts would hold. So this gives a step's cost, and the
speed-up that is calculated from it for a number of tokens a step that you state.
"""

import argparse
import json
import random
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.compare.__main__ import interpreter
from benchmarks.compare.engines import ROOT, Contender, Engine, EngineFailed
from benchmarks.compare.models import Model, find_model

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


def start_engines(
    stack: ExitStack, model: Model, drafts: dict[str, Any], args: argparse.Namespace
) -> dict[str, list[Engine]]:
    """For each package, an engine without drafts and one with them, all starting side by side."""
    options = model.options | {"max_num_seqs": max(args.requests), **args.options}
    options["kv_cache_memory_bytes"] = int(args.cache_gib * 2**30)
    ours = Contender("paceline", "paceline", sys.executable, ROOT / "src")
    kinds = [(ours, options, {"method": "none"}, drafts | {"adaptive": False})]
    if args.vllm:
        theirs = model.vllm_options | options
        kinds.append((Contender("vLLM", "vllm", args.vllm), theirs, None, drafts))
    return {
        contender.name: [
            stack.enter_context(Engine(contender, own | {"speculative_config": one}))
            for one in configs
        ]
        for contender, own, *configs in kinds
    }


def report(title: str, pair: list[Engine], vocab_size: int, args: argparse.Namespace) -> None:
    for count in args.requests:
        rng = random.Random(count)
        prompts = [rng.choices(range(vocab_size), k=args.context) for _ in range(count)]
        runs = (one.call("time_steps", prompts, args.steps, 1 + args.rounds) for one in pair)
        plain, drafting = (median(times[1:]) for times in runs)  # the first records graphs
        line = f"{title}, {count} requests: plain {1e3 * plain:.2f} ms, "
        line += f"{args.method} {1e3 * drafting:.2f} ms, cost {drafting / plain:.2f}x"
        if args.tokens_a_step:
            line += f", calculated speed-up {args.tokens_a_step * plain / drafting:.2f}x"
        print(line, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", help="from benchmarks/compare/shapes.toml")
    parser.add_argument("method", choices=_LENGTHS)
    parser.add_argument("--vllm", type=interpreter, metavar="PYTHON", help="one that has vLLM")
    parser.add_argument("--cache-gib", type=float, default=12, help="for each engine")
    parser.add_argument("--layers", type=int, help="cut the shape to so many")
    parser.add_argument("--requests", type=int, nargs="+", default=[1, 8, 32])
    parser.add_argument("--context", type=int, default=512, help="tokens in each prompt")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tokens-a-step", type=float, help="such as a published figure")
    parser.add_argument("--options", type=json.loads, default={}, help="for LLM, as JSON")
    args = parser.parse_args()
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        model = find_model(args.shape, scratch, args.layers)
        drafts = {"method": args.method, "num_speculative_tokens": _LENGTHS[args.method]}
        if args.method == "dflash":
            drafts["model"] = write_dflash_head(model, scratch)
        pairs, failures = start_engines(stack, model, drafts, args), []
        for name, pair in list(pairs.items()):
            try:
                for engine in pair:
                    engine.wait_until_ready()
            except EngineFailed as error:
                failures.append(str(error))
                del pairs[name]
        for name, pair in pairs.items():
            report(f"{model.name} on {name}", pair, model.config["vocab_size"], args)
    if failures:
        sys.exit("\n".join(failures))


if __name__ == "__main__":
    main()
