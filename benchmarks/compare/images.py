"""Times requests with one image each, beside vLLM or transformers, and gives the compute ceiling.

    python -m benchmarks.compare.images qwen3-vl-8b --vllm VENV/bin/python --tflops 694
    python -m benchmarks.compare.images HuggingFaceTB/SmolVLM-256M-Instruct --images 1 \\
        --outputs 64 --transformers float32 bfloat16

The images are noise, new in each run, and already decoded. A run's time includes resizing them.
"""

import argparse
import json
import statistics
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from benchmarks.compare.__main__ import interpreter, positive
from benchmarks.compare.engines import ROOT, Contender, Engine, EngineFailed
from benchmarks.compare.models import Model, find_model, read_config
from benchmarks.compare.report import OURS, Report

PROMPTS = {
    "idefics3": "<|im_start|>User:<image>Describe this picture.<end_of_utterance>\nAssistant:",
    "qwen3_vl": "<|vision_start|><|image_pad|><|vision_end|>Describe this picture.",
}
_QWEN_FIRST_SPECIAL = 151652
_QWEN_SPECIALS = "vision_start", "vision_end", "vision_pad", "image_pad", "video_pad", "endoftext"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.compare.images",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("model", help=f"a shape, folder or hub name, of the type {' or '.join(PROMPTS)}")
    add("--vllm", type=interpreter, metavar="PYTHON", help="an interpreter that has vLLM")
    add("--transformers", nargs="+", default=[], metavar="DTYPE", help="on the CPU, in each type")
    for flag, whose in (("", "paceline and vLLM"), ("peer-", "vLLM")):
        add(f"--{flag}options", type=json.loads, default={}, metavar="JSON", help=f"for {whose}")
    add("--images", type=positive, default=64, help="requests in a run")
    add("--side", type=positive, default=1024, help="of each image, in pixels")
    add("--outputs", type=positive, default=1, help="tokens of each reply")
    add("--rounds", type=positive, default=3)
    add("--tflops", type=float, help="the device's rate for large products, for the ceiling")
    add("--output", type=Path, metavar="FILE", help="append the figure as a line of JSON")
    return parser.parse_args()


def write_qwen_processor(folder: Path) -> None:
    """What a shape lacks: a tokenizer of bytes with Qwen's special ids, and Qwen3-VL's settings."""
    words = sorted(pre_tokenizers.ByteLevel.alphabet())
    words += [f"word{index}" for index in range(len(words), _QWEN_FIRST_SPECIAL)]
    tokenizer = Tokenizer(models.BPE({word: index for index, word in enumerate(words)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([f"<|{name}|>" for name in _QWEN_SPECIALS])
    tokenizer.save(str(folder / "tokenizer.json"))
    pixels = {"patch_size": 16, "temporal_patch_size": 2, "merge_size": 2}
    pixels |= {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    pixels |= {"size": {"shortest_edge": 2**16, "longest_edge": 2**24}}
    files = {
        "tokenizer_config": {"tokenizer_class": "Qwen2Tokenizer", "eos_token": "<|endoftext|>"},
        "preprocessor_config": pixels | {"image_processor_type": "Qwen2VLImageProcessorFast"},
        "video_preprocessor_config": pixels | {"video_processor_type": "Qwen3VLVideoProcessor"},
    }
    for name, fields in files.items():
        whole = fields | {"processor_class": "Qwen3VLProcessor"}
        (folder / f"{name}.json").write_text(json.dumps(whole))


def qwen_flops(model: Model, side: int, num_tokens: int) -> float:
    """The products that one request's prompt needs, with the tower's and with attention's."""
    text = model.config
    vision = {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304}
    vision |= {"deepstack_visual_indexes": [8, 16, 24]} | read_config(model.folder)["vision_config"]
    patches, width, hidden = (side // 16) ** 2, vision["hidden_size"], text["hidden_size"]
    block = width * (4 * width + 2 * vision["intermediate_size"] + 2 * patches)
    mergers = (1 + len(vision["deepstack_visual_indexes"])) * width * (4 * width + hidden)
    queries, keys = (text[f"num_{x}_heads"] * text["head_dim"] for x in ("attention", "key_value"))
    layer = hidden * (2 * queries + 2 * keys + 3 * text["intermediate_size"]) + queries * num_tokens
    tower = patches * (1536 * width + vision["depth"] * block + mergers)
    return 2 * (tower + num_tokens * text["num_hidden_layers"] * layer)


def contenders(args: argparse.Namespace, model: Model) -> list[tuple[Contender, dict]]:
    options = model.options | {"skip_tokenizer_init": False}
    options["limit_mm_per_prompt"] = {"image": 1, "video": 0}
    tokens = max(args.images * (args.side**2 // 512 + args.outputs + 256), model.context + 256)
    options |= {"kv_cache_memory_bytes": tokens * model.cache_bytes_per_token} | args.options
    found = [(Contender(OURS, "paceline", sys.executable, ROOT / "src"), options)]
    if args.vllm:
        found.append((Contender("vLLM", "vllm", args.vllm), options | args.peer_options))
    for dtype in args.transformers:
        peer = Contender(f"transformers {dtype}", "transformers", sys.executable)
        found.append((peer, {"model": str(model.folder), "dtype": dtype}))
    return found


def main() -> None:
    args = parse_arguments()
    report = Report(0, args.output, None)
    with ExitStack() as stack:
        model = find_model(args.model, Path(stack.enter_context(tempfile.TemporaryDirectory())))
        if (family := read_config(model.folder)["model_type"]) not in PROMPTS:
            sys.exit(f"{args.model} is a {family} model, and not {' or '.join(PROMPTS)}.")
        if not model.has_weights:
            write_qwen_processor(model.folder)
        engines = [stack.enter_context(Engine(*one)) for one in contenders(args, model)]
        rates: dict[str, list[float]] = {engine.contender.name: [] for engine in engines}
        lengths = {}
        for run in range(-1, args.rounds):  # -1 is the warm-up
            for engine in engines[:: -1 if run % 2 else 1]:
                if (name := engine.contender.name) not in rates:
                    continue
                try:
                    if run < 0:
                        engine.wait_until_ready()
                    request = PROMPTS[family], args.images, args.side, args.outputs, run + 1
                    seconds, lengths[name] = engine.call("describe_images", *request)
                except EngineFailed as error:
                    report.fail(model.name, error)
                    del rates[name]
                    continue
                rates[name] += [60 * args.images / seconds] * (run >= 0)
        print(f"{model.name}: tokens in a prompt: {lengths}")
        report.add(model.name, "images", rates, "/min")
        if args.tflops and family == "qwen3_vl" and OURS in rates:
            flops = qwen_flops(model, args.side, lengths[OURS])
            share = statistics.median(rates[OURS]) / 60 * flops / (args.tflops * 1e12)
            print(f"  {flops / 1e12:.1f} TFLOP a request: {share:.0%} of the compute ceiling")
    if report.failures:
        sys.exit("\n".join(["Failed:", *report.failures]))


if __name__ == "__main__":
    main()
