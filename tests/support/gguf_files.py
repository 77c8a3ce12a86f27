"""GGUF files of Llama and Mixtral models for tests, and what the CPU makes of a matrix."""

import json
import shutil
from itertools import cycle

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from paceline.config import EngineArgs
from paceline.platforms.cpu import CpuPlatform
from paceline.platforms.ggml import GGML_GROUPS, GgmlMatrix

_EXPERTS = {"w1": "gate", "w3": "up", "w2": "down"}


def cpu_ops():
    return CpuPlatform().create_ops(torch.bfloat16, EngineArgs("unused", cpu_threads=1))


def read_back(matrix):
    """The matrix as the CPU's kernels hold it, in float32."""
    ops = cpu_ops()
    rows = ops.upload(np.arange(matrix.shape[0], dtype=np.int32))
    return ops.to_torch(ops.embed(ops.pack_linear(matrix), rows)).clone()


def encode(floats, kind):
    """The bytes of each row. The library cannot quantize to every type; those get noise."""
    import gguf

    number = gguf.GGMLQuantizationType[kind]
    if kind not in GGML_GROUPS or kind in ("Q4_1", "Q5_0", "Q5_1"):
        return gguf.quantize(floats, number)
    shape = gguf.quant_shape_to_byte_shape(floats.shape, number)
    noise = np.random.default_rng(floats.view(np.uint32).flat[0]).integers(0, 256, shape, np.uint8)
    rows = GgmlMatrix.of_noise(kind, torch.from_numpy(noise).flatten(0, -2))
    return rows.values.numpy().reshape(shape)


def write_gguf(source, target, types=("F32",), twin=None, edit=None, **options):
    """Matrices take the `types` in turn, and an up projection that of its gate.

    `twin` is a folder for the same model in float32. `edit` gets the writer before it writes.
    """
    import gguf

    config = json.loads((source / "config.json").read_text())
    tensors = {k: v.float().numpy() for k, v in load_file(source / "model.safetensors").items()}
    writer = gguf.GGUFWriter(target, "llama", **options)
    _describe(writer, config)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    stacks, kinds, chosen = {}, cycle(types), {}
    for name in tensors:
        if ".experts." in name:
            stored = f"blk.{name.split('.')[2]}.ffn_{_EXPERTS[name.split('.')[-2]]}_exps.weight"
        else:
            stored = names.get_name(name, try_suffixes=[".weight"])
        stacks.setdefault(stored, []).append(name)
    for stored, members in sorted(stacks.items()):
        floats = np.stack([tensors[name] for name in members])
        kind = "F32"
        if floats.ndim == 3 and "gate_inp" not in stored:
            kind = chosen[stored] = chosen.get(stored.replace("_up", "_gate")) or next(kinds)
        number, data = gguf.GGMLQuantizationType[kind], encode(floats, kind)
        tensors |= zip(members, gguf.dequantize(data, number), strict=True)
        data = data if "_exps" in stored else data[0]
        if "attn_q" in stored or "attn_k" in stored:  # the halves of each head are interleaved
            heads = data.reshape(-1, 2, _head_dim(config) // 2, data.shape[1])
            data = heads.swapaxes(1, 2).reshape(data.shape)
        writer.add_tensor(stored, data, raw_dtype=number)
    if edit:
        edit(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    if twin:
        shutil.copytree(source, twin)
        floats = {name: torch.from_numpy(values.copy()) for name, values in tensors.items()}
        save_file(floats, twin / "model.safetensors", {"format": "pt"})
    return target


def _head_dim(config):
    return config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]


def _describe(writer, config):
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    if "num_local_experts" in config:
        writer.add_expert_count(config["num_local_experts"])
        writer.add_expert_used_count(config["num_experts_per_tok"])
    rope = config["rope_parameters"]
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] == "llama3":
        from transformers import LlamaConfig
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        scaled = ROPE_INIT_FUNCTIONS["llama3"](LlamaConfig(**config))[0].numpy()
        plain = rope["rope_theta"] ** -(np.arange(len(scaled)) / len(scaled))
        writer.add_tensor("rope_freqs.weight", (plain / scaled).astype(np.float32))
