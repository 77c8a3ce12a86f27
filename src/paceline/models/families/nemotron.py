"""Nemotron-H: each block is one layer, of Mamba-2, attention without rotation, MLP or experts."""

from collections.abc import Callable
from functools import partial

from paceline.models.decoder import Decoder, MtpParts
from paceline.models.layers import Attention, Block, Experts, Layer, Mamba2, Mlp, Norm, Scope
from paceline.models.layers.experts import LatentExperts
from paceline.models.layers.feed_forward import read_activation
from paceline.models.layers.router import grouped_router
from paceline.models.loading.checkpoint import Naming

_NAMING = Naming(renames={r"^backbone\.": "model."}, foreign=("mtp.",))
_KINDS = {"M": "linear_attention", "*": "full_attention", "-": "mlp", "E": "moe"}
_DEFAULTS = {
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
    "norm_topk_prob": True,
}
# Older files have these names, which win.
_OLDER_NAMES = {
    "mamba_n_groups": "n_groups",
    "mamba_d_conv": "conv_kernel",
    "mamba_dt_limit": "time_step_limit",
    "mamba_conv_bias": "use_conv_bias",
}


def nemotron_h(model: Scope) -> Decoder:
    config, kinds = model.config, _layer_types(model)
    renamed = {new: config.get(old) for old, new in _OLDER_NAMES.items() if old in config.fields}
    model = model.with_defaults(**_DEFAULTS).with_fields(
        **renamed,
        layers_block_type=kinds,
        num_hidden_layers=len(kinds),
        rms_norm_eps=config.number("layer_norm_epsilon", 1e-5),
    )
    blocks = [Block(_layer(at / "mixer", Norm(at / "norm"))) for at in model.blocks()]
    mtp = partial(_mtp, model / "mtp") if config.get("num_nextn_predict_layers") else None
    norm = Norm(model / "norm_f")
    return Decoder(model, blocks, norm=norm, embedding="embeddings", naming=_NAMING, mtp=mtp)


def _mtp(at: Scope) -> MtpParts:
    """Its attention and its experts are stored as a block each."""
    kinds = ["full_attention", "moe"]
    at.config.require(mtp_hybrid_override_pattern="*E")
    at.config.choice("mtp_layers_block_type", kinds, ["attention", "moe"], None)
    first, last = at.with_fields(layers_block_type=kinds, num_hidden_layers=2).blocks()
    block = Block(*(_layer(one / "mixer", Norm(one / "norm")) for one in (first, last)))
    norms = Norm(first / "enorm"), Norm(first / "hnorm")
    return MtpParts(*norms, first / "eh_proj", block, Norm(last / "final_layernorm"))


def _layer_types(model: Scope) -> list[str]:
    """A stated `num_hidden_layers` keeps only the first of them."""
    config = model.config
    kinds = config.get("layers_block_type", config.get("layer_types"))
    if kinds is None:
        pattern = config.get("hybrid_override_pattern")
        if not isinstance(pattern, str) or not pattern or set(pattern) - set(_KINDS):
            raise config.bad_field("hybrid_override_pattern", pattern, "a string of M, *, - and E")
        kinds = [_KINDS[letter] for letter in pattern]
    if not isinstance(kinds, list) or not kinds:
        raise config.bad_field("layers_block_type", kinds, "a list")
    if (count := config.size("num_hidden_layers", len(kinds))) > len(kinds):
        raise config.bad_field("num_hidden_layers", count, f"at most the {len(kinds)} listed")
    return kinds[:count]


def _layer(at: Scope, norm: Norm) -> Layer:
    config, kind = at.config, at.layer_type(*_KINDS.values(), field="layers_block_type")
    if kind == "linear_attention":
        return _mamba(at, norm)
    if kind == "full_attention":
        return Attention(at, norm, bias=False, rotary=None)
    activation = read_activation(at, "relu2", field="mlp_hidden_act")
    bias = bool(config.get("mlp_bias"))

    def mlp(at: Scope, norm: Norm | None, inner: int) -> Mlp:
        return Mlp(at, norm, activation=activation, inner=inner, bias=bias, up=("up_proj",))

    if kind == "mlp":
        return mlp(at, norm, config.size("intermediate_size"))
    shared = mlp(at / "shared_experts", None, config.size("moe_shared_expert_intermediate_size"))
    experts: Callable[..., Experts] = Experts
    if config.get("moe_latent_size") is not None:
        experts = partial(LatentExperts, width=config.size("moe_latent_size"), bias=bias)
    return experts(
        at,
        norm,
        grouped_router(at / "gate"),
        inner=config.size("moe_intermediate_size"),
        activation=activation,
        shared=shared,
        separate=("up_proj", "down_proj"),
        stacked=("experts.up_proj", "experts.down_proj"),
    )


def _mamba(at: Scope, norm: Norm) -> Mamba2:
    config = at.config
    read_activation(at, "silu_gate", field="mamba_hidden_act")
    return Mamba2(
        at,
        norm,
        num_heads=config.size("mamba_num_heads", 128),
        head_dim=config.size("mamba_head_dim", 64),
        state_size=config.size("ssm_state_size", 128),
        groups=("n_groups", 8),
        conv_width=config.size("conv_kernel", 4),
        conv_bias=bool(config.get("use_conv_bias", True)),
        bias=bool(config.get("use_bias")),
        eps=config.number("rms_norm_eps"),
    )
