"""Loads an EAGLE head's parts, under their names in the original or the speculators layout."""

from dataclasses import dataclass

import numpy as np
import torch

from paceline.config import ModelConfig
from paceline.exceptions import ConfigError, ModelLoadError
from paceline.models.layout import common_layout
from paceline.models.loader import Loader
from paceline.models.quantize import quantize
from paceline.platforms.tensors import Activation, AttentionLayer, LinearWeight, Norm, Tensor


@dataclass(frozen=True)
class EagleLayer:
    attention_norm: Norm | None
    qkv: LinearWeight | None  # None where a layer has joined inputs
    attention: AttentionLayer
    output: LinearWeight
    mlp_norm: Norm
    up: LinearWeight
    down: LinearWeight


class EagleParts:
    def __init__(
        self, config: ModelConfig, target: ModelConfig, load: Loader, max_len: int
    ) -> None:
        self.ops, self.config, self._load = load.ops, config, load
        is_speculators = config.get("speculators_model_type") is not None
        # There, the count is often that of the target, whose config the layer's was copied from.
        if is_speculators and not self._is_stored("layers.1.mlp.up_proj.weight"):
            config = config.with_fields(num_hidden_layers=1)
        self._layout = layout = common_layout(config.with_defaults(vocab_size=target.vocab_size))
        self.num_layers, self.width = len(layout.layers), layout.hidden_size
        self.target_width = target.size("hidden_size")
        rotary = layout.layers[0].rotary
        self._rotary = None if rotary is None else self.ops.upload(rotary.table(max_len))

    def name(self, *names: str, tensor: str = ".weight") -> str:
        """The one that is stored, with or without the usual root; failing that, the first."""
        rooted = [root + name for name in names for root in ("", "model.")]
        return next((name for name in rooted if self._is_stored(name + tensor)), names[0])

    def layer_prefix(self, number: int) -> str:
        others = ("midlayer.", "transformer.") if number == 0 else ()
        return self.name(f"layers.{number}.", *others, tensor="mlp.up_proj.weight")

    def layer(self, number: int, has_qkv: bool) -> EagleLayer:
        at, spec = self.layer_prefix(number), self._layout.layers[number].attention
        width, inner = self.width, self._layout.intermediate_size
        head_norms = [
            self.optional_norm(f"{at}self_attn.{x}_norm", size=spec.head_dim) for x in "qk"
        ]
        input_norm = self.norm if number else self.optional_norm
        up = {at + "mlp.gate_proj": inner, at + "mlp.up_proj": inner}
        return EagleLayer(
            attention_norm=input_norm(at + "input_layernorm") if has_qkv else None,
            qkv=self.linear(self.qkv_sizes(at), width) if has_qkv else None,
            attention=AttentionLayer(spec, self._rotary, *head_norms),
            output=self.linear({at + "self_attn.o_proj": width}, spec.num_heads * spec.head_dim),
            mlp_norm=self.norm(at + "post_attention_layernorm"),
            up=self.linear(up, width, "silu_gate"),
            down=self.linear({at + "mlp.down_proj": width}, inner),
        )

    def qkv_sizes(self, at: str) -> dict[str, int]:
        spec = self._layout.layers[0].attention
        heads = {"q": spec.num_heads, "k": spec.num_kv_heads, "v": spec.num_kv_heads}
        return {f"{at}self_attn.{x}_proj": count * spec.head_dim for x, count in heads.items()}

    def linear(
        self, outputs: dict[str, int], inputs: int, activation: Activation | None = None
    ) -> LinearWeight:
        return self._load.linear(outputs, inputs, self._has_bias(outputs), activation)

    def halves(self, outputs: dict[str, int]) -> tuple[LinearWeight, LinearWeight]:
        """A weight for two joined inputs, as one for each."""
        stacked = [self._read(f"{name}.weight", n, 2 * self.width) for name, n in outputs.items()]
        bias, kind = None, self._load.weight_format.kind
        if self._has_bias(outputs):
            bias = torch.cat([self._read(f"{name}.bias", size) for name, size in outputs.items()])
        parts = [half.contiguous() for half in torch.cat(stacked).chunk(2, dim=1)]
        first, second = (quantize(half, kind) if kind else half for half in parts)
        return self.ops.pack_linear(first, bias), self.ops.pack_linear(second)

    def norm(self, name: str, size: int | None = None) -> Norm:
        return self._load.norm(name, size or self.width, self._layout.norm_eps)

    def optional_norm(self, *names: str, size: int | None = None) -> Norm | None:
        name = self.name(*names)
        return self.norm(name, size) if self._is_stored(f"{name}.weight") else None

    def embedding(self) -> LinearWeight | None:
        """None stands for the target's."""
        name = self.name("embed_tokens")
        if not self._is_stored(f"{name}.weight") and self._can_borrow("embed_tokens"):
            return None
        return self._load.vocabulary(name, self._layout.vocab_size, self.width)

    def output_head(self) -> tuple[LinearWeight | None, Tensor | None]:
        """The head, or None for the target's, and the `sources` that `Ops.spread_logits` needs."""
        name, whole = self.name("lm_head"), self._layout.vocab_size
        size = self.config.size("draft_vocab_size", whole)
        if size > whole:
            raise self.config.bad_field("draft_vocab_size", size, f"at most the target's {whole}")
        if size == whole and not self._is_stored(f"{name}.weight") and self._can_borrow("lm_head"):
            return None, None
        return self._load.vocabulary(name, size, self.width), self._sources(size, whole)

    def finish(self) -> None:
        self._load.checkpoint.finish(("t2d", "d2t", "verifier"))

    def _sources(self, size: int, whole: int) -> Tensor | None:
        checkpoint, name = self._load.checkpoint, self.name("d2t", tensor="")
        if size == whole and not self._is_stored(name):
            return None
        ids = np.arange(size)
        if self._is_stored(name) or name not in checkpoint:  # random weights need no real map
            ids += checkpoint.read(name, (size,), torch.device("cpu"), ("I64", "I32")).numpy()
        if ids.min() < 0 or ids.max() >= whole:
            raise ModelLoadError(
                f"d2t in {self.config.files.model} maps to ids from {ids.min()} to {ids.max()}, "
                f"but the vocabulary has {whole}. Use a head that was trained for this model."
            )
        sources = np.full(whole, -1, np.int32)
        sources[ids] = np.arange(size)
        return self.ops.upload(sources)

    def _can_borrow(self, name: str) -> bool:
        if self.width != self.target_width and name + ".weight" not in self._load.checkpoint:
            raise ConfigError(
                f"{self.config.files.model} has no {name} and a hidden size of {self.width}, but "
                f"the target's has {self.target_width}. Use a head that was trained for this model."
            )
        return self.width == self.target_width

    def _has_bias(self, outputs: dict[str, int]) -> bool:
        return self._is_stored(f"{next(iter(outputs))}.bias")

    def _is_stored(self, tensor: str) -> bool:
        """False with dummy weights, which so give the plainest head."""
        return self._load.checkpoint.shape_of(tensor) is not None

    def _read(self, tensor: str, *shape: int) -> torch.Tensor:
        return self._load.checkpoint.read(tensor, shape, self.ops.load_device)
