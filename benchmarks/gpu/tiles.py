"""Times whole decode steps under other tile sizes, to choose those of `platforms/gpu/tiles.py`.

Usage: python -m benchmarks.gpu.tiles SHAPE:BATCH[,BATCH...][:QUANTIZATION] ...
A shape may also be a folder with a config.json. With fp8, the cache is FP8 too.
It varies decode attention, and the products for one row. products.py has those for several.
"""

import itertools
import random
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

from benchmarks.compare.models import find_model
from benchmarks.gpu.tuning import compile_all, device_ops, tune
from paceline.config import EngineArgs, ModelConfig
from paceline.messages import SamplingSpec
from paceline.models.families import FAMILIES
from paceline.models.layers import Scope
from paceline.models.loading.checkpoint import DummyCheckpoint
from paceline.models.loading.formats import WeightFormat
from paceline.models.loading.loader import Loader
from paceline.platforms.gpu.tiles import AttentionTile, LinearTile
from paceline.platforms.tensors import BatchShape
from paceline.worker.protocol import NewBlocks, NewRow, StepPlan
from paceline.worker.rows import RowWriter

LAYERS, PAGE, LONGEST = 10, 64, 1700


def read_config(folder, layers):
    overrides = {"num_hidden_layers": layers, "vocab_size": 1024}
    return ModelConfig.load(EngineArgs(folder, hf_overrides=overrides))


def decode_step(ops, folder, quantization, batch, layers):
    rng, config = random.Random(0), read_config(folder, layers)
    model = FAMILIES[config.model_type].declare(Scope(config))
    model.load(Loader(ops, DummyCheckpoint("bfloat16", 0), WeightFormat(quantization), LONGEST + 1))
    lengths = [300] if batch == 1 else [rng.randrange(100, LONGEST) for _ in range(batch)]
    needs = [length // PAGE + 1 for length in lengths]
    free = rng.sample(range(sum(needs)), sum(needs))
    caches = [ops.new_cache(spec, len(free), PAGE) for spec in model.attention_specs]
    for cache in caches:
        cache.copy_(torch.randn_like(cache, dtype=torch.bfloat16))
    writer, sampling = RowWriter(ops, 1024, LONGEST, PAGE), SamplingSpec(seed=0, max_tokens=1)
    rows = list(range(batch))
    new = [NewRow(r, [0], 1, 0, sampling) for r in rows]
    runs = [NewBlocks(r, 0, 0, tuple(free.pop() for _ in range(needs[r]))) for r in rows]
    writer.apply(StepPlan(rows, [1] * batch, new, runs))
    computed = ops.upload(np.array(lengths, np.int32))

    shape = BatchShape(batch, batch, 0)

    def step():
        writer.tables.computed[:batch] = computed
        inputs = ops.gather_inputs(writer.tables, shape, model.attention_specs[:1])
        return model.forward(inputs, caches, None)

    return step


def candidates(folder, quantization, batch):
    """Tiles to try: for decode attention, and for each weight's product with one row."""
    config, product = read_config(folder, 1), itertools.product
    [spec] = FAMILIES[config.model_type].declare(Scope(config)).attention_specs
    if batch > 1:
        shapes = [(32, 2, 3), (32, 2, 4), (64, 2, 3), (64, 4, 3), (64, 2, 4), (64, 4, 4)]
        attention = [AttentionTile(16, *s, ahead) for s, ahead in product(shapes, (0, 128, 256))]
        spans = [(target, 64) for target in (16, 33, 49, 66, 99, 132, 264)]
        return {"decode_spans": spans, "for_decode": attention}
    hidden, inner = config.size("hidden_size"), config.size("intermediate_size")
    q_size = spec.num_heads * spec.head_dim
    qkv_size = q_size + 2 * spec.num_kv_heads * spec.head_dim
    weights = [(hidden, inner), (2 * inner, hidden), (hidden, q_size), (qkv_size, hidden)]
    if quantization in ("int4", "int8"):  # a thread takes 16 bytes of each row
        shapes, bits = product((4, 8, 16), (1, 2, 4, 8)), int(quantization[-1])
        linear = [LinearTile(1, n, 4096 * warps // bits, warps, 2) for n, warps in shapes]
        return {("for_one_integer_row", *weight): linear for weight in weights}
    shapes = product((2, 4, 8), (2, 4, 8, 16), (1, 2, 4))
    linear = [LinearTile(1, n, 256 * warps, warps, early) for n, warps, early in shapes]
    shapes = [(32, 2, 2), (64, 2, 2), (64, 4, 2), (64, 4, 3), (128, 4, 2), (128, 8, 2)]
    return {
        "decode_spans": list(product((33, 132), (32, 64, 128, 512))),
        "for_decode": [AttentionTile(16, *shape, 512) for shape in shapes],
        **{("for_one_row", *weight): linear for weight in weights},
    }


def main(arguments, scratch):
    for shape, batches, *rest in (argument.split(":") for argument in arguments):
        folder, quantization = str(find_model(shape, scratch).folder), next(iter(rest), None)
        ops = device_ops("fp8" if quantization == "fp8" else "auto")
        for batch in map(int, batches.split(",")):
            options = candidates(folder, quantization, batch)
            compile_all(ops, decode_step(ops, folder, quantization, batch, 1), options)
            step = decode_step(ops, folder, quantization, batch, LAYERS)
            tune(ops, f"{shape}, {batch} sequences", step, options, LAYERS)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1:], Path(scratch))
