"""Quantized checkpoints, packed by each format's own library.

A packer rounds a network's matrices in place, and returns the checkpoint that stores them so.
"""

import copy
import importlib
import json
import runpy
import sys
import types
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import save_file

# `make test` puts AutoAWQ and AutoGPTQ here, without their dependencies. They no longer import
# whole beside transformers, so only the modules that pack are run.
LIBRARIES = Path(sys.prefix) / "packers"


def write_quantized(source, folder, packer):
    """Returns the quantized folder, and one of float32 that holds the same values."""
    from transformers import AutoModelForCausalLM

    network = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    with torch.no_grad():
        tensors, settings = packer(network)
    network.save_pretrained(folder / "plain")
    config = json.loads((source / "config.json").read_text()) | {"quantization_config": settings}
    (folder / "packed").mkdir()
    (folder / "packed" / "config.json").write_text(json.dumps(config))
    kept = {name: tensor.contiguous().clone() for name, tensor in tensors.items()}
    save_file(kept, folder / "packed" / "model.safetensors")
    return folder / "packed", folder / "plain"


def _library(path):
    if not (LIBRARIES / path).exists():
        pytest.skip(f"`make test` could not install {path}")
    return LIBRARIES / path


def _replace_projections(network, pack):
    """One projection is left as it is, as checkpoints do."""
    tensors = {name: tensor.bfloat16() for name, tensor in network.state_dict().items()}
    for name, module in network.named_modules():
        if name.endswith("_proj") and not name.endswith("0.self_attn.o_proj"):
            del tensors[f"{name}.weight"]
            tensors |= {f"{name}.{part}": tensor for part, tensor in pack(module).items()}
    return tensors


def _round(module, bits, group, symmetric):
    """Returns scales and zero points, as [outputs, groups]."""
    groups = module.weight.view(module.out_features, -1, group)
    low, high = groups.aminmax(dim=2, keepdim=True)
    scales = ((high - low) / (2**bits - 1)).half().float()
    zeros = torch.full_like(low, 2 ** (bits - 1)) if symmetric else (-low / scales).round()
    groups.copy_((((groups / scales).round() + zeros).clamp(0, 2**bits - 1) - zeros) * scales)
    return scales[..., 0], zeros[..., 0]


def awq(group):
    def packer(network):
        packages = {name: types.ModuleType(name) for name in ("awq", "awq.modules")}
        packages["awq"].__path__ = [str(_library("awq"))]
        with mock.patch.dict(sys.modules, packages):
            layer = runpy.run_path(_library("awq/modules/linear/gemm.py"))["WQLinear_GEMM"]

        def pack(module):
            scales, zeros = (x.T.contiguous() for x in _round(module, 4, group, False))
            return layer.from_linear(module, 4, group, False, scales, zeros).state_dict()

        settings = {"quant_method": "awq", "bits": 4, "group_size": group, "version": "gemm"}
        return _replace_projections(network, pack), settings | {"zero_point": True}

    return packer


def gptq(bits, group, symmetric):
    def packer(network):
        importlib.import_module("transformers.pytorch_utils")
        path = _library("auto_gptq/nn_modules/qlinear/qlinear_cuda_old.py")
        layer = runpy.run_path(path)["QuantLinear"]

        def pack(module):
            packed = layer(bits, group, module.in_features, module.out_features, False)
            packed.pack(module, *_round(module, bits, packed.group_size, symmetric), None)
            return packed.state_dict() | {"scales": packed.scales.half()}

        settings = {"quant_method": "gptq", "bits": bits, "group_size": group, "sym": symmetric}
        return _replace_projections(network, pack), settings | {"desc_act": group == -1}

    return packer


def fp8(block=None):
    """The format is PyTorch's own type beside a scale, so there is no library to call."""

    def pack(module):
        (n, k), (rows, columns) = module.weight.shape, block or module.weight.shape
        pool = torch.nn.functional.max_pool2d
        scales = pool(module.weight.abs()[None], (rows, columns), ceil_mode=True)[0] / 448
        spread = scales.repeat_interleave(rows, 0).repeat_interleave(columns, 1)[:n, :k]
        values = (module.weight / spread).to(torch.float8_e4m3fn)
        module.weight.copy_(values.float() * spread)
        if block:
            return {"weight": values, "weight_scale_inv": scales}
        return {"weight": values, "weight_scale": scales.reshape(()), "input_scale": torch.ones(())}

    scheme = "dynamic" if block else "static"
    settings = {"quant_method": "fp8", "activation_scheme": scheme, "weight_block_size": block}
    return lambda network: (_replace_projections(network, pack), settings)


def compressed_tensors(preset):
    def packer(network):
        library = pytest.importorskip("compressed_tensors")
        from compressed_tensors import quantization
        from compressed_tensors.quantization.utils import calculate_qparams

        twin = copy.deepcopy(network)
        scheme = {"config_groups": {preset: ["Linear"]}, "ignore": ["lm_head"]}
        quantization.apply_quantization_config(twin, quantization.QuantizationConfig(**scheme))
        for name, module in twin.named_modules():
            if hasattr(module, "weight_scale"):
                rule, grid = module.quantization_scheme.weights, module.weight_scale.shape
                rows, columns = grid if len(grid) == 2 else (1, 1)
                blocks = module.weight.view(rows, -1, columns, module.in_features // columns)
                scales, zeros = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), rule)
                module.weight_scale.copy_(scales.view(grid))
                module.weight_zero_point.copy_(zeros.view(grid))
                parameters = module.weight, module.weight_scale, module.weight_zero_point
                rounded = quantization.fake_quantize(*parameters, rule)
                network.get_submodule(name).weight.copy_(rounded)
        compressor = library.ModelCompressor.from_pretrained_model(twin)
        compressor.compress_model(twin)
        return twin.state_dict(), compressor.quantization_config.model_dump(mode="json")

    return packer
