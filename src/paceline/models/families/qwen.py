"""Qwen2 and 2.5: biases on queries, keys and values. Qwen3: a norm on each head instead."""

from functools import partial

from paceline.models.decoder import Decoder
from paceline.models.families.llama import llama_block
from paceline.models.layers import Block, Experts, Mlp, Norm, Scope
from paceline.models.layers.attention import read_window, window_size


def qwen2(model: Scope) -> Decoder:
    model = _with_window(model)
    biases = partial(llama_block, bias=True, output_bias=False)
    return Decoder(model, [biases(at, window=_window(at)) for at in model.blocks()])


def qwen3(model: Scope) -> Decoder:
    model = _with_window(model.with_defaults(head_dim=128))
    blocks = [llama_block(at, head_norm=Norm, window=_window(at)) for at in model.blocks()]
    return Decoder(model, blocks)


def qwen3_moe(model: Scope) -> Decoder:
    model = _with_window(model.with_defaults(num_key_value_heads=4, num_experts_per_tok=8))
    config = model.config
    dense, period = config.integers("mlp_only_layers", []), config.size("decoder_sparse_step", 1)
    inner, renormalize = config.size("moe_intermediate_size"), bool(config.get("norm_topk_prob"))
    experts = partial(Experts, inner=inner, renormalize=renormalize)

    def block(at: Scope) -> Block:
        is_dense = at.index in dense or (at.index + 1) % period
        return llama_block(at, Mlp if is_dense else experts, head_norm=Norm, window=window_size(at))

    return Decoder(model, map(block, model.blocks()))


def _with_window(model: Scope) -> Scope:
    if model.config.get("use_sliding_window"):
        return model.with_defaults(sliding_window=4096)
    return model.with_fields(sliding_window=None)


def _window(at: Scope) -> int | None:
    return read_window(at, at.index >= at.config.size("max_window_layers", 28, least=0))
