"""Qwen2 and 2.5: biases on queries, keys and values. Qwen3: a norm on each head instead."""

from collections.abc import Callable
from functools import partial

from paceline.models.decoder import Decoder
from paceline.models.families.llama import llama_block
from paceline.models.families.multimodal import TEXT_TOWER
from paceline.models.layers import Block, Experts, Layer, Mlp, Norm, Router, Scope
from paceline.models.layers.attention import read_window, window_size
from paceline.models.loading.checkpoint import Naming


def qwen2(model: Scope, naming: Naming | None = None) -> Decoder:
    model = _with_window(model)
    biases = partial(llama_block, bias=True, output_bias=False)
    return Decoder(model, [biases(at, window=_window(at)) for at in model.blocks()], naming=naming)


def qwen3(model: Scope, naming: Naming | None = None) -> Decoder:
    model = _with_window(model.with_defaults(head_dim=128))
    blocks = [llama_block(at, head_norm=Norm, window=_window(at)) for at in model.blocks()]
    return Decoder(model, blocks, naming=naming)


def qwen2_5_vl(model: Scope) -> Decoder:
    defaults = {"rope_theta": 1e6, "rms_norm_eps": 1e-5, "num_key_value_heads": 8}
    return qwen2(model.with_defaults(**defaults, max_window_layers=80), TEXT_TOWER)


def qwen3_vl(model: Scope) -> Decoder:
    model = model.with_defaults(rope_theta=5e5, num_key_value_heads=32)
    return qwen3(model.with_fields(use_sliding_window=False, layer_types=None), TEXT_TOWER)


def qwen2_moe(model: Scope) -> Decoder:
    model = model.with_defaults(num_key_value_heads=16, num_experts_per_tok=4, qkv_bias=True)
    model = _with_window(model)
    config = model.config
    is_windowed = config.get("use_sliding_window")  # if not, transformers has a window of 0
    experts = partial(experts_with_shared, renormalize=bool(config.get("norm_topk_prob")))
    biases = partial(llama_block, bias=bool(config.get("qkv_bias")), output_bias=False)

    def block(at: Scope) -> Block:
        slides = at.index % 2 == 0 and at.index < config.size("max_window_layers", 28, least=0)
        window = read_window(at, slides)
        if not is_windowed and "sliding_attention" in config.get("layer_types", []):
            raise config.bad_field("use_sliding_window", False, "true, with sliding layers")
        return biases(at, dense_or(at, experts), window=window)

    return Decoder(model, map(block, model.blocks()))


def qwen3_moe(model: Scope, naming: Naming | None = None) -> Decoder:
    model = _with_window(model.with_defaults(num_key_value_heads=4, num_experts_per_tok=8))

    def experts(at: Scope, norm: Norm) -> Experts:
        router = Router(at / "gate", renormalize=bool(at.config.get("norm_topk_prob")))
        return Experts(at, norm, router, inner=at.config.size("moe_intermediate_size"))

    def block(at: Scope) -> Block:
        return llama_block(at, dense_or(at, experts), head_norm=Norm, window=window_size(at))

    return Decoder(model, map(block, model.blocks()), naming=naming)


def qwen3_vl_moe(model: Scope) -> Decoder:
    model = model.with_defaults(rope_theta=5e5, num_key_value_heads=16, num_experts_per_tok=4)
    return qwen3_moe(model.with_fields(use_sliding_window=False, norm_topk_prob=True), TEXT_TOWER)


def experts_with_shared(at: Scope, norm: Norm | None, *, renormalize: bool) -> Experts:
    """A mixture beside a shared expert, which has a sigmoid gate."""
    config = at.config
    return Experts(
        at,
        norm,
        Router(at / "gate", renormalize=renormalize, shared_gate=at / "shared_expert_gate"),
        inner=config.size("moe_intermediate_size"),
        shared=Mlp(
            at / "shared_expert", None, inner=config.size("shared_expert_intermediate_size")
        ),
    )


def dense_or(at: Scope, experts: Callable[[Scope, Norm], Layer]) -> Callable[[Scope, Norm], Layer]:
    """`experts`, unless the config gives the block at `at` a dense MLP."""
    dense = at.config.integers("mlp_only_layers", [])
    is_dense = at.index in dense or (at.index + 1) % at.config.size("decoder_sparse_step", 1)
    return Mlp if is_dense else experts


def _with_window(model: Scope) -> Scope:
    if model.config.get("use_sliding_window"):
        return model.with_defaults(sliding_window=4096)
    return model.with_fields(sliding_window=None)


def _window(at: Scope) -> int | None:
    return read_window(at, at.index >= at.config.size("max_window_layers", 28, least=0))
