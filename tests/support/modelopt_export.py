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
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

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
            if (which := rule["quantizer_name"]) == "*weight_quantizer" or (
                which == "*input_quantizer" and is_static
            ):
                rules.append(dict(rule, quantizer_name=modules + which))
    return {"quant_cfg": rules, "algorithm": "max"}


def dequantize(tensors, name, shape):
    values, scales = tensors[f"{name}.weight"], tensors[f"{name}.weight_scale"]
    if values.dtype == torch.uint8:
        settings = {"double_scale": tensors[f"{name}.weight_scale_2"], "block_sizes": {-1: 16}}
        return NVFP4QTensor(shape, torch.float32, values).dequantize(scale=scales, **settings)
    if scales.dtype == torch.uint8:
        return MXFP8QTensor(shape, torch.float32, values).dequantize(scale=scales)
    blocks = {-1: 128, -2: 128} if scales.ndim == 4 else None
    scales = scales.squeeze((1, 3)) if blocks else scales.reshape(-1, 1)
    return FP8QTensor(shape, torch.float32, values).dequantize(scale=scales, block_sizes=blocks)


@torch.no_grad()
def export(source, folder, recipes):
    folder = Path(folder)
    network = AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16)
    modelopt.quantize(network, combine(recipes), lambda one: one(torch.arange(200)[None]))
    export_hf_checkpoint(network, export_dir=folder / "packed")

    tensors = load_file(folder / "packed" / "model.safetensors")
    plain = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    unread = {name.rpartition(".")[0] for name in tensors if name.endswith(".weight_scale")}
    for name, module in with_separate_experts(plain).named_modules():
        for stored in unread & {name, name.replace("model.", "backbone.", 1)}:
            module.weight.copy_(dequantize(tensors, stored, module.weight.shape))
            unread.remove(stored)
    assert not unread, unread
    plain.save_pretrained(folder / "plain")


if __name__ == "__main__":
    for job in json.loads(sys.argv[1]):
        export(*job)
