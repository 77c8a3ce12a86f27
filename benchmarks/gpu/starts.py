"""Times a start from real safetensors files, beside vLLM's, and a swap between two models.

    python -m benchmarks.gpu.starts llama-3.1-8b [--vllm PYTHON] [--from-disk]

The shape's weights are written once, as random values, to a folder under --scratch. A start lasts
from a new process to its first token, with the files in the page cache. The first has empty
compile caches. A swap lasts from a request for the unloaded model to its first token, on a
server with room for one. Both of its models are these files, under two names.
"""

import argparse
import json
import math
import os
import statistics
import sys
import tempfile
import time
import urllib.request
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.compare.engines import ROOT, Contender, Engine
from benchmarks.compare.models import find_model
from benchmarks.gpu.llama_shapes import llama_shapes
from benchmarks.http_server import serving

_SHARD_BYTES = 5 * 10**9
_NOISE_VALUES = 2**24
_BFLOAT16_ONE = 0x3F80


def write_weights(folder: Path, shapes: dict[str, tuple[int, ...]]) -> None:
    """One block of noise is written over and over, so that this takes only the disk's time."""
    draw = np.random.default_rng(0)
    noise = (draw.normal(0, 0.02, 2 * _NOISE_VALUES).astype("f4").view("u4") >> 16).astype("u2")
    shards: list[dict[str, Any]] = [{}]
    end = 0
    for name, shape in shapes.items():
        if end + (size := 2 * math.prod(shape)) > _SHARD_BYTES:
            shards, end = [*shards, {}], 0
        shards[-1][name] = {"dtype": "BF16", "shape": shape, "data_offsets": [end, end + size]}
        end += size
    places = {}
    for number, shard in enumerate(shards, 1):
        path = folder / f"model-{number:05}-of-{len(shards):05}.safetensors"
        header = json.dumps({"__metadata__": {"format": "pt"}, **shard}).encode()
        header += b" " * (-len(header) % 8)
        with path.open("wb") as file:
            file.write(len(header).to_bytes(8, "little") + header)
            for name in shard:
                places[name], count = path.name, math.prod(shapes[name])
                if len(shapes[name]) == 1:
                    file.write(np.full(count, _BFLOAT16_ONE, "u2"))
                    continue
                for left in range(count, 0, -_NOISE_VALUES):
                    file.write(noise[draw.integers(_NOISE_VALUES) :][: min(left, _NOISE_VALUES)])
    index = {"metadata": {}, "weight_map": places}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def forget_pages(folder: Path) -> None:
    for path in folder.glob("*.safetensors"):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def time_plain_read(folder: Path) -> float:
    started, buffer = time.monotonic(), bytearray(2**26)
    for path in folder.glob("*.safetensors"):
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass
    return time.monotonic() - started


def time_start(contender: Contender, options: dict[str, Any], cache: Path, label: str) -> None:
    with Engine(contender, options, timeout=300, compile_cache=cache / contender.name) as engine:
        print(f"{contender.name} start, {label}: {engine.wait_until_ready():.2f} s", flush=True)


def time_swaps(options: dict[str, Any], cache: Path, count: int, rest_s: float) -> None:
    share = options.get("gpu_memory_utilization", 0.92)
    entries = [options | {"served_model_name": x, "gpu_memory_utilization": share} for x in "ab"]
    os.environ["TRITON_CACHE_DIR"] = str(cache / "paceline" / "TRITON_CACHE_DIR")
    names, log = iter("ab" * (count + 1)), []
    rounds = {
        "first loads": (2, rest_s),
        f"swaps after a rest of {rest_s:g} s": (count, rest_s),
        "swaps back to back": (count, 0.0),
    }
    try:
        with serving(
            *map(json.dumps, entries), f"--gpu-memory-utilization={share}", log=log
        ) as url:
            for label, (number, pause_s) in rounds.items():
                times = []
                for _ in range(number):
                    time.sleep(pause_s)
                    times.append(time_first_token(url, next(names)))
                each = " ".join(f"{seconds:.2f}" for seconds in times)
                print(f"{label}: median {statistics.median(times):.2f} s ({each})", flush=True)
    finally:
        print("The server's log ends:\n", *log[-12:], sep="", flush=True)


def time_first_token(url: str, model: str) -> float:
    body = json.dumps({"model": model, "prompt": [1] * 16, "max_tokens": 1}).encode()
    request = urllib.request.Request(f"{url}/v1/completions", body)
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    started = time.monotonic()
    with direct.open(request, timeout=120) as reply:
        assert json.load(reply)["usage"]["completion_tokens"] == 1
    return time.monotonic() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("shape", help="A Llama from benchmarks/compare/shapes.toml, or a model.")
    parser.add_argument("--layers", type=int, help="Fewer than the shape has.")
    parser.add_argument("--vllm", metavar="PYTHON", help="An interpreter that has vLLM.")
    parser.add_argument("--from-disk", action="store_true", help="Also start with no page cache.")
    parser.add_argument("--swaps", type=int, default=3, help="Of each kind. 0 starts no server.")
    parser.add_argument("--rest", type=float, default=3.0, help="Seconds for the spare's imports.")
    parser.add_argument("--options", type=json.loads, default={}, help="For paceline, as JSON.")
    parser.add_argument("--scratch", type=Path, help="Default: the temporary folder.")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.scratch) as scratch:
        cache, model = Path(scratch), find_model(args.shape, Path(scratch), args.layers)
        if not model.has_weights:
            write_weights(model.folder, llama_shapes(model.config))
        size = sum(path.stat().st_size for path in model.folder.glob("*.safetensors"))
        print(f"{model.name}: {size / 1e9:.2f} GB of files", flush=True)
        common = {"model": str(model.folder), "skip_tokenizer_init": True}
        common["max_model_len"] = min(model.context, 8192)
        ours = Contender("paceline", "paceline", sys.executable, ROOT / "src")
        options = common | args.options
        time_start(ours, options, cache, "empty compile cache")
        time_start(ours, options, cache, "warm")
        if args.swaps:
            time_swaps(options, cache, args.swaps, args.rest)
        if args.from_disk:
            forget_pages(model.folder)
            time_start(ours, options, cache, "warm, files on disk only")
            forget_pages(model.folder)
            print(f"a plain read of the files: {time_plain_read(model.folder):.2f} s", flush=True)
        if args.vllm:
            theirs = Contender("vllm", "vllm", args.vllm)
            time_start(theirs, common | model.vllm_options, cache, "empty compile cache")
            time_start(theirs, common | model.vllm_options, cache, "warm")


if __name__ == "__main__":
    main()
