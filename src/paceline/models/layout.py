"""`Layout`: all that a config says about a decoder, in the terms that every family shares."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Literal

from paceline.config import ModelConfig
from paceline.models.rotary import Rotary, read_rotary
from paceline.platforms.tensors import Activation, AttentionSpec, Routing

_SYNONYMS = {"silu": ("swish",), "gelu_tanh": ("gelu_new", "gelu_fast", "gelu_pytorch_tanh")}


@dataclass(frozen=True)
class Names:
    """Where a checkpoint keeps each module. One name for several projections means fused."""

    roots: tuple[str, ...] = ("model.", "")  # the prefixes in use; the first is the usual one
    heads: tuple[str, ...] = ("lm_head",)
    foreign: tuple[str, ...] = ()  # parts of names that mark tensors with no use here
    transposed: bool = False  # whether a layer's matrices are stored as [inputs, outputs]

    # Under the root.
    embedding: str = "embed_tokens"
    positions: str | None = None
    layers: str = "layers"
    final_norm: str = "norm"

    # Under a layer.
    attention_norm: str = "input_layernorm"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    output: str = "self_attn.o_proj"
    output_norm: str | None = None
    mlp_norm: str = "post_attention_layernorm"
    up: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    down: str = "mlp.down_proj"
    down_norm: str | None = None


@dataclass(frozen=True)
class ExpertNames:
    """Under a layer. The first of several names is the one in published checkpoints."""

    routers: tuple[str, ...] = ("mlp.gate",)
    # The gate, up and down projections of expert number {}.
    separate: tuple[str, ...] = tuple(f"mlp.experts.{{}}.{x}_proj" for x in ("gate", "up", "down"))
    # Pairs of tensors that hold all experts' gate and up, and down, projections.
    stacked: tuple[tuple[str, str], ...] = (("mlp.experts.gate_up_proj", "mlp.experts.down_proj"),)


@dataclass(frozen=True)
class Mixture:
    num_experts: int
    intermediate_size: int
    routing: Routing
    names: ExpertNames


@dataclass(frozen=True)
class LayerLayout:
    attention: AttentionSpec
    rotary: Rotary | None
    mixture: Mixture | None = None  # in place of the dense MLP


@dataclass(frozen=True)
class Layout:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layers: tuple[LayerLayout, ...]
    activation: Activation
    tied_head: bool
    norm_eps: float
    norm_kind: Literal["rms", "rms_plus_one", "layer"] = "rms"
    qk_norm: Literal["head", "projection"] | None = None
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    num_positions: int = 0  # of a learned position embedding
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    logit_softcap: float | None = None
    names: Names = field(default_factory=Names)

    def with_layers(self, change: Callable[[int, LayerLayout], LayerLayout]) -> "Layout":
        return replace(self, layers=tuple(change(*pair) for pair in enumerate(self.layers)))

    def with_attention(self, **changes: float | None) -> "Layout":
        return self.with_layers(
            lambda _, layer: replace(layer, attention=replace(layer.attention, **changes))  # type: ignore[arg-type]
        )

    def with_windows(self, config: ModelConfig, by_default: Callable[[int], bool]) -> "Layout":
        """`by_default(index)` says whether a layer slides, for configs with no layer_types."""
        if config.get("sliding_window") is None:
            return self
        window, count = config.size("sliding_window"), len(self.layers)
        known = "full_attention", "sliding_attention"
        kinds = config.get("layer_types") or [known[by_default(index)] for index in range(count)]
        if not isinstance(kinds, list) or len(kinds) < count or any(k not in known for k in kinds):
            raise config.bad_field("layer_types", kinds, f"a list of {count} from {known}")

        def slide(index: int, layer: LayerLayout) -> LayerLayout:
            size = window if kinds[index] == "sliding_attention" else None
            return replace(layer, attention=replace(layer.attention, window=size))

        return self.with_layers(slide)

    def with_experts(
        self,
        config: ModelConfig,
        intermediate_size: int,
        renormalize: bool,
        names: ExpertNames | None = None,
        is_sparse: Callable[[int], bool] = lambda _: True,
    ) -> "Layout":
        count = config.size("num_local_experts", config.get("num_experts"))
        top_k = config.size("num_experts_per_tok")
        if top_k > count:
            raise config.bad_field("num_experts_per_tok", top_k, f"at most {count}")
        routing = Routing(top_k, renormalize)
        mixture = Mixture(count, intermediate_size, routing, names or ExpertNames())
        return self.with_layers(
            lambda index, layer: replace(layer, mixture=mixture) if is_sparse(index) else layer
        )


def common_layout(config: ModelConfig, activation: Activation = "silu_gate") -> Layout:
    """Llama's, from which a family states how it departs."""
    hidden_size, num_heads = config.size("hidden_size"), config.size("num_attention_heads")
    num_kv_heads = config.size("num_key_value_heads", num_heads)
    head_dim = config.size("head_dim", hidden_size // num_heads)
    if num_heads % num_kv_heads:
        raise config.bad_field("num_key_value_heads", num_kv_heads, f"a divisor of {num_heads}")
    if head_dim % 2:
        raise config.bad_field("head_dim", head_dim, "even")
    function = activation.removesuffix("_gate")
    named = config.get("hidden_act", function)
    if named != function and named not in _SYNONYMS.get(function, ()):
        raise config.bad_field("hidden_act", named, f"a name for {function}")
    attention = AttentionSpec(num_heads, num_kv_heads, head_dim, head_dim**-0.5)
    layer = LayerLayout(attention, read_rotary(config, head_dim))
    return Layout(
        vocab_size=config.vocab_size,
        hidden_size=hidden_size,
        intermediate_size=config.size("intermediate_size"),
        layers=(layer,) * config.size("num_hidden_layers"),
        activation=activation,
        tied_head=bool(config.get("tie_word_embeddings")),
        norm_eps=config.number("rms_norm_eps", 1e-6),
        qkv_bias=bool(config.get("attention_bias")),
        output_bias=bool(config.get("attention_bias")),
        mlp_bias=bool(config.get("mlp_bias")),
    )
