"""The pre-norm decoder that every family shares, written against `Ops`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch

from paceline.config import ModelConfig
from paceline.models.checkpoint import Checkpoint
from paceline.models.rotary import read_frequencies, rotary_table
from paceline.platforms.ops import Ops
from paceline.platforms.tensors import (
    Activation,
    AttentionLayer,
    AttentionSpec,
    Batch,
    LayerCache,
    LinearWeight,
    Norm,
    Tensor,
)


@dataclass(frozen=True)
class Layout:
    """All that a config says about the network. A family states where it departs from these."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    attention: AttentionSpec
    frequencies: torch.Tensor
    norm_eps: float
    tied_head: bool
    attention_bias: bool
    mlp_bias: bool = False
    qk_norm: bool = False


@dataclass(frozen=True)
class Layer:
    attention_norm: Norm
    qkv: LinearWeight
    attention: AttentionLayer
    output: LinearWeight
    mlp_norm: Norm
    gate_up: LinearWeight
    down: LinearWeight


class Decoder:
    architecture: ClassVar[str]
    default_head_dim: ClassVar[int | None] = None

    @classmethod
    def read_layout(cls, config: ModelConfig) -> Layout:
        hidden_size, num_heads = config.size("hidden_size"), config.size("num_attention_heads")
        num_kv_heads = config.size("num_key_value_heads", num_heads)
        head_dim = config.size("head_dim", cls.default_head_dim or hidden_size // num_heads)
        if num_heads % num_kv_heads:
            raise config.bad_field("num_key_value_heads", num_kv_heads, f"a divisor of {num_heads}")
        if head_dim % 2:
            raise config.bad_field("head_dim", head_dim, "even")
        if config.get("hidden_act", "silu") not in ("silu", "swish"):
            raise config.bad_field("hidden_act", config.get("hidden_act"), "'silu'")
        return Layout(
            vocab_size=config.vocab_size,
            hidden_size=hidden_size,
            intermediate_size=config.size("intermediate_size"),
            num_layers=config.size("num_hidden_layers"),
            attention=AttentionSpec(num_heads, num_kv_heads, head_dim, head_dim**-0.5),
            frequencies=read_frequencies(config, head_dim),
            norm_eps=config.number("rms_norm_eps", 1e-6),
            tied_head=bool(config.get("tie_word_embeddings")),
            attention_bias=bool(config.get("attention_bias")),
        )

    def __init__(self, ops: Ops, layout: Layout, checkpoint: Checkpoint, max_len: int) -> None:
        self._ops = ops
        load = _Loader(ops, layout, checkpoint)
        rotary = ops.upload(rotary_table(layout.frequencies, max_len))
        self._embedding, self._head = load.embedding_and_head()
        self._layers = [load.layer(f"model.layers.{i}", rotary) for i in range(layout.num_layers)]
        self._final_norm = load.norm("model.norm", layout.hidden_size)
        checkpoint.finish()
        self.attention_specs = [layer.attention.spec for layer in self._layers]

    def forward(self, batch: Batch, caches: Sequence[LayerCache], keep: Tensor | None) -> Tensor:
        """The residual stream [T, hidden] after the last layer, or only its rows `keep`."""
        ops = self._ops
        x = ops.embed(self._embedding, batch.token_ids)
        for layer, cache in zip(self._layers, caches, strict=True):
            qkv = ops.linear(x, layer.qkv, norm=layer.attention_norm)
            attended = ops.attention(qkv, layer.attention, cache, batch)
            if keep is not None and layer is self._layers[-1]:  # no later layer reads the others
                x, attended = ops.take(x, keep), ops.take(attended, keep)
            x = ops.linear(attended, layer.output, residual=x)
            gated = ops.linear(x, layer.gate_up, norm=layer.mlp_norm)
            x = ops.linear(gated, layer.down, residual=x)
        return x

    def logits(self, hidden: Tensor) -> Tensor:
        return self._ops.logits(hidden, self._head, norm=self._final_norm)


@dataclass(frozen=True)
class _Loader:
    """Reads tensors under transformers' names, and packs them for the platform."""

    ops: Ops
    layout: Layout
    checkpoint: Checkpoint

    def embedding_and_head(self) -> tuple[LinearWeight, LinearWeight]:
        vocab_size, hidden_size = self.layout.vocab_size, self.layout.hidden_size
        names = ["model.embed_tokens", "lm_head"]
        if self.layout.tied_head:  # stored under either name, or both
            self.checkpoint.ignore("lm_head.weight")
            only_head = [f"{name}.weight" in self.checkpoint for name in names] == [False, True]
            names = [names[only_head]]
        weights = [self.linear({name: vocab_size}, hidden_size) for name in names]
        return weights[0], weights[-1]

    def layer(self, prefix: str, rotary: Tensor) -> Layer:
        layout, spec = self.layout, self.layout.attention
        hidden, inner = layout.hidden_size, layout.intermediate_size
        q_size, kv_size = spec.num_heads * spec.head_dim, spec.num_kv_heads * spec.head_dim
        attn, mlp = f"{prefix}.self_attn", f"{prefix}.mlp"
        qkv = {f"{attn}.q_proj": q_size, f"{attn}.k_proj": kv_size, f"{attn}.v_proj": kv_size}
        gate_up = {f"{mlp}.gate_proj": inner, f"{mlp}.up_proj": inner}
        head_norms = [self.norm(f"{attn}.{x}_norm", spec.head_dim) for x in "qk" if layout.qk_norm]
        return Layer(
            attention_norm=self.norm(f"{prefix}.input_layernorm", hidden),
            qkv=self.linear(qkv, hidden, layout.attention_bias),
            attention=AttentionLayer(spec, rotary, *head_norms),
            output=self.linear({f"{attn}.o_proj": hidden}, q_size, layout.attention_bias),
            mlp_norm=self.norm(f"{prefix}.post_attention_layernorm", hidden),
            gate_up=self.linear(gate_up, hidden, layout.mlp_bias, "silu_gate"),
            down=self.linear({f"{mlp}.down_proj": hidden}, inner, layout.mlp_bias),
        )

    def linear(
        self,
        outputs: dict[str, int],
        inputs: int,
        has_bias: bool = False,
        activation: Activation | None = None,
    ) -> LinearWeight:
        """One weight from the named projections, stacked in order."""

        def stacked(suffix: str, *trailing: int) -> torch.Tensor:
            parts = [self._read(f"{name}.{suffix}", n, *trailing) for name, n in outputs.items()]
            return torch.cat(parts) if len(parts) > 1 else parts[0]

        bias = stacked("bias") if has_bias else None
        return self.ops.pack_linear(stacked("weight", inputs), bias, activation)

    def norm(self, name: str, size: int) -> Norm:
        return Norm(self.ops.pack_vector(self._read(f"{name}.weight", size)), self.layout.norm_eps)

    def _read(self, name: str, *shape: int) -> torch.Tensor:
        return self.checkpoint.read(name, shape, self.ops.load_device)
