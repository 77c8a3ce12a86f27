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

# `make test` puts AutoAWQ, AutoGPTQ and ModelOpt here. The first two no longer import whole beside
# transformers, so only the modules that pack are run.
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


def library_path(path):
    if not (LIBRARIES / path).exists():
        pytest.skip(f"`make test` could not install {path}")
    return LIBRARIES / path


def with_separate_experts(network):
    """A twin that shares the weights, with modules for each expert in place of stacks."""
    twin = copy.deepcopy(network, {id(tensor): tensor for tensor in network.parameters()})

    def expert(stacks, index):
        up = stacks.gate_up_proj if hasattr(stacks, "gate_up_proj") else stacks.up_proj
        ups = up[index].split(stacks.down_proj.shape[2])
        matrices = dict(zip(("gate_proj", "up_proj")[-len(ups) :], ups, strict=True))
        modules = torch.nn.ModuleDict()
        for name, matrix in (matrices | {"down_proj": stacks.down_proj[index]}).items():
            modules[name] = torch.nn.Linear(*matrix.shape[::-1], bias=False)
            modules[name].weight.data = matrix.data
        return modules

    for name, stacks in network.named_modules():
        if name.endswith(".experts") and network.config.model_type != "gpt_oss":
            experts = [expert(stacks, index) for index in range(len(stacks.down_proj))]
            twin.set_submodule(name, torch.nn.ModuleList(experts))
    return twin


def _replace_projections(network, pack):
    """One projection is left as it is, as checkpoints do."""
    network = with_separate_experts(network)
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
        packages["awq"].__path__ = [str(library_path("awq"))]
        with mock.patch.dict(sys.modules, packages):
            layer = runpy.run_path(library_path("awq/modules/linear/gemm.py"))["WQLinear_GEMM"]

        def pack(module):
            scales, zeros = (x.T.contiguous() for x in _round(module, 4, group, False))
            return layer.from_linear(module, 4, group, False, scales, zeros).state_dict()

        settings = {"quant_method": "awq", "bits": 4, "group_size": group, "version": "gemm"}
        return _replace_projections(network, pack), settings | {"zero_point": True}

    return packer


def gptq(bits, group, symmetric):
    def packer(network):
        importlib.import_module("transformers.pytorch_utils")
        path = library_path("auto_gptq/nn_modules/qlinear/qlinear_cuda_old.py")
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
    settings["modules_to_not_convert"] = ["model.layers.0.self_attn.o_proj"]
    return lambda network: (_replace_projections(network, pack), settings)


def fp8_stacks(block, by_halves=False):
    """Experts as transformers stacks them. `by_halves`: gate and up each have their own blocks."""

    def packer(network):
        from transformers import FineGrainedFP8Config
        from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

        dense = [name for name, one in network.named_modules() if isinstance(one, torch.nn.Linear)]
        config = FineGrainedFP8Config(weight_block_size=block, modules_to_not_convert=dense)
        quantizer = types.SimpleNamespace(quantization_config=config)
        tensors = {name: tensor.bfloat16() for name, tensor in network.state_dict().items()}
        apart = fp8(block)(network)[0] if by_halves else {}
        for name, stack in network.named_parameters():
            if by_halves and stack.ndim == 3:
                parent, _, which = name.rpartition(".")
                modules = ["gate_proj", "up_proj"] if which == "gate_up_proj" else [which]
                for suffix in ("", "_scale_inv"):
                    parts = [[f"{parent}.{e}.{m}" for m in modules] for e in range(len(stack))]
                    joined = [torch.cat([apart[f"{m}.weight{suffix}"] for m in p]) for p in parts]
                    tensors[name + suffix] = torch.stack(joined)
            elif by_halves:
                stack.copy_(tensors.get(name, stack))  # undoes the rounding of the rest
            elif stack.ndim == 3:
                packed = Fp8Quantize(quantizer).convert({name: stack})
                tensors |= packed
                stack.copy_(Fp8Dequantize(quantizer)._dequantize_one(*packed.values(), stack.dtype))
        return tensors, config.to_dict()

    return packer


def gpt_oss_mxfp4(network):
    """transformers packs only on a GPU, so the bytes are random, and it says what they mean."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    tensors = {name: tensor.bfloat16() for name, tensor in network.state_dict().items()}
    generator = torch.Generator().manual_seed(0)
    for name, stack in network.named_parameters():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            groups = len(stack), stack.shape[2], stack.shape[1] // 32
            blocks = torch.randint(256, (*groups, 16), generator=generator).byte()
            scales = torch.randint(119, 123, groups, generator=generator).byte()
            stack.copy_(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))
            del tensors[name]
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
    skipped = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"]
    return tensors, {"quant_method": "mxfp4", "modules_to_not_convert": skipped}


def compressed_tensors(presets, ignore=("lm_head",)):
    """`presets` is one for every projection, or the targets of each of several."""

    def packer(network):
        library = pytest.importorskip("compressed_tensors")
        from compressed_tensors import quantization
        from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

        network = with_separate_experts(network)
        twin = copy.deepcopy(network)
        groups = {presets: ["Linear"]} if isinstance(presets, str) else copy.deepcopy(presets)
        scheme = {"config_groups": groups, "ignore": list(ignore)}
        quantization.apply_quantization_config(twin, quantization.QuantizationConfig(**scheme))
        for name, module in twin.named_modules():
            if hasattr(module, "weight_scale"):
                rule, grid = module.quantization_scheme.weights, module.weight_scale.shape
                rows, columns = grid if len(grid) == 2 else (1, 1)
                blocks = module.weight.view(rows, -1, columns, module.in_features // columns)
                if (overall := getattr(module, "weight_global_scale", None)) is not None:
                    overall.copy_(generate_gparam(blocks.min(), blocks.max()))
                extremes = blocks.amin((1, 3)), blocks.amax((1, 3))
                scales, zeros = calculate_qparams(*extremes, rule, overall)
                module.weight_scale.copy_(scales.view(grid))
                module.weight_zero_point.copy_(zeros.view(grid))
                parameters = module.weight, module.weight_scale, module.weight_zero_point
                rounded = quantization.fake_quantize(*parameters, rule, overall)
                network.get_submodule(name).weight.copy_(rounded)
        compressor = library.ModelCompressor.from_pretrained_model(twin)
        compressor.compress_model(twin)
        return twin.state_dict(), compressor.quantization_config.model_dump(mode="json")

    return packer
