"""Has ModelOpt quantize and export a model, and dequantize what it wrote.

A program of its own, because importing ModelOpt changes transformers and takes seconds.
Usage: python -m tests.support.modelopt_export JOBS
JOBS is a JSON list of [source, folder, recipes], where `recipes` maps globs of modules to the
names of ModelOpt's configs. Each folder gets `packed`, and `plain` with the same values.
"""

import json
import sys
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file

from tests.support.packers import LIBRARIES, with_separate_experts

sys.path.append(str(LIBRARIES))

import modelopt.torch.quantization as modelopt
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.quantization.qtensor import FP8QTensor, MXFP8QTensor, NVFP4QTensor


def combine(recipes):
    """Activations are left alone where ModelOpt can round them only on a GPU."""
    rules = [{"quantizer_name": "*", "enable": False}]
    for modules, name in recipes.items():
        for rule in getattr(modelopt, name)["quant_cfg"]:
            is_static = "cfg" in rule and "block_sizes" not in (rule["cfg"] or {})
            which = rule["quantizer_name"]
            if which == "*weight_quantizer" or (which == "*input_quantizer" and is_static):
                rules.append(dict(rule, quantizer_name=modules + which))
    return {"quant_cfg": rules, "algorithm": "max"}


def dequantize(shape, values, scales, global_scale):
    if values.dtype == torch.uint8:
        settings = {"double_scale": global_scale, "block_sizes": {-1: 16}}
        return NVFP4QTensor(shape, torch.float32, values).dequantize(scale=scales, **settings)
    if scales.dtype == torch.uint8:
        return MXFP8QTensor(shape, torch.float32, values).dequantize(scale=scales)
    blocks = {-1: 128, -2: 128} if scales.ndim == 4 else None
    scales = scales.squeeze((1, 3)) if blocks else scales.reshape(-1, 1)
    return FP8QTensor(shape, torch.float32, values).dequantize(scale=scales, block_sizes=blocks)


@torch.no_grad()
def export(source, folder, recipes):
    folder = Path(folder)
    kind = getattr(transformers, transformers.AutoConfig.from_pretrained(source).architectures[0])
    network = kind.from_pretrained(source, dtype=torch.bfloat16)
    modelopt.quantize(network, combine(recipes), lambda one: one(torch.arange(200)[None]))
    export_hf_checkpoint(network, export_dir=folder / "packed")

    tensors = load_file(folder / "packed" / "model.safetensors")
    plain = kind.from_pretrained(source, dtype=torch.float32)
    tensors = {name.replace("backbone.", "model."): one for name, one in tensors.items()}
    unread = {name for name in tensors if name.endswith("weight_scale")}
    for name, matrix in with_separate_experts(plain).named_parameters():
        is_stack = matrix.ndim == 3  # gpt-oss's, whose matrices are transposed
        if (scale := name + ("_weight_scale" if is_stack else "_scale")) in unread:
            unread.remove(scale)
            parts = matrix, tensors[name], tensors[scale]
            matrix, *stored = (one.mT if is_stack and one.ndim == 3 else one for one in parts)
            stored = [one.contiguous() for one in stored]
            matrix.copy_(dequantize(matrix.shape, *stored, tensors.get(f"{scale}_2")))
    assert not unread, unread
    plain.save_pretrained(folder / "plain")


if __name__ == "__main__":
    for job in json.loads(sys.argv[1]):
        export(*job)
