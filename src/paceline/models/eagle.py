"""EAGLE and EAGLE-3 heads: a layer or two that guess the target's next state, and so its token.

Where a head joins an embedding to a state, the weight is kept as two halves, each with its own
norm in front. Their products add up to that of the joined input.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch

from paceline.config import ModelConfig
from paceline.exceptions import ConfigError
from paceline.models.decoder import Decoder
from paceline.models.eagle_parts import EagleParts
from paceline.platforms.tensors import Batch, LayerCache, Norm, Tensor


def check_fit(method: str, head: ModelConfig, target: ModelConfig) -> None:
    """Reads no weights."""
    field = "target_hidden_size" if method == "eagle3" else "hidden_size"
    size, wanted = head.size(field, head.get("hidden_size")), target.size("hidden_size")
    if size != wanted:
        raise ConfigError(
            f"{head.files.model} was made for a hidden size of {size}, but {target.files.model} "
            f"has {wanted}. Use a head that was trained for this model."
        )
    if method == "eagle3":
        tapped_layers(head, target)


def tapped_layers(head: ModelConfig, target: ModelConfig) -> list[int]:
    """The target's layers whose inputs an EAGLE-3 head reads."""
    count, field = target.size("num_hidden_layers"), "eagle_aux_hidden_state_layer_ids"
    usual = head.section("eagle_config").integers(field, [2, count // 2, count - 3])
    numbers = head.integers(field, usual)
    if not numbers or not all(0 <= number < count for number in numbers):
        raise ConfigError(
            f"{head.files.model} reads the layers {numbers}, but {target.files.model} has "
            f"{count}. Use a head that was trained for this model."
        )
    return numbers


class EagleHead(ABC):
    tapped_layers: Sequence[int] = ()  # if none, it reads the target's final states
    _final_norm: Norm | None

    def __init__(self, parts: EagleParts, target: Decoder, first_qkv: bool) -> None:
        self._ops, self._target = parts.ops, target
        self.width, self.target_width = parts.width, parts.target_width
        self._embedding, self._head, self._sources = parts.embedding(), *parts.output_head()
        self._layers = [parts.layer(n, first_qkv or n > 0) for n in range(parts.num_layers)]
        self.attention_specs = [layer.attention.spec for layer in self._layers]

    @abstractmethod
    def fuse(self, states: Tensor) -> Tensor:
        """From the target's states, side by side, to one that this head could have made."""

    @abstractmethod
    def _enter(self, embedded: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """The residual stream and the projections that the first layer attends with."""

    def attend(
        self, token_ids: Tensor, state: Tensor, batch: Batch, caches: Sequence[LayerCache]
    ) -> tuple[Tensor, Tensor]:
        """All that the cache needs: the pass up to the last attention. `state` may be changed."""
        ops, own = self._ops, self._embedding
        embedded = self._target.embed(token_ids) if own is None else ops.embed(own, token_ids)
        x, qkv = self._enter(embedded, state)
        attended = ops.attention(qkv, self._layers[0].attention, caches[0], batch)
        for number, layer in enumerate(self._layers[1:], 1):
            x = self._feed_forward(number - 1, x, attended)
            qkv = ops.linear(x, layer.qkv, norm=layer.attention_norm)
            attended = ops.attention(qkv, layer.attention, caches[number], batch)
        return x, attended

    def finish(self, x: Tensor, attended: Tensor) -> Tensor:
        """The next states, from any rows of what `attend` gave."""
        return self._feed_forward(-1, x, attended)

    def logits(self, state: Tensor) -> Tensor:
        """Over the target's vocabulary."""
        if self._head is None:
            return self._target.project(state, self._final_norm)
        logits = self._ops.logits(state, self._head, norm=self._final_norm)
        return logits if self._sources is None else self._ops.spread_logits(logits, self._sources)

    def new_states(self, count: int) -> Tensor:
        return self._zeros(count, self.width)

    def new_inbox(self, count: int) -> Tensor:
        """Room for the target's states."""
        return self._zeros(count, self.target_width * max(len(self.tapped_layers), 1))

    def _zeros(self, *shape: int) -> Tensor:
        return self._ops.pack_activations(torch.zeros(shape, device=self._ops.load_device))

    def _feed_forward(self, number: int, x: Tensor, attended: Tensor) -> Tensor:
        linear, layer = self._ops.linear, self._layers[number]
        x = linear(attended, layer.output, residual=x)
        return linear(linear(x, layer.up, norm=layer.mlp_norm), layer.down, residual=x)


class Eagle(EagleHead):
    """The two outer norms are those of HASS, a variant."""

    def __init__(self, parts: EagleParts, target: Decoder) -> None:
        super().__init__(parts, target, first_qkv=True)
        self._fc = parts.halves({parts.name("fc", "fusion_fc"): self.width})
        self._embedding_norm = parts.optional_norm("embed_layernorm", "embedding_layernorm")
        self._final_norm = parts.optional_norm("lm_head_layernorm", "pre_lm_head_layernorm")
        self._input_norm = self._layers[0].attention_norm or parts.optional_norm("hidden_layernorm")
        parts.finish()

    def fuse(self, states: Tensor) -> Tensor:
        return self._target.normalized(states)

    def _enter(self, embedded: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        linear = self._ops.linear
        x = linear(embedded, self._fc[0], norm=self._embedding_norm)
        x = linear(state, self._fc[1], residual=x)
        return x, linear(x, self._layers[0].qkv, norm=self._input_norm)


class Eagle3(EagleHead):
    def __init__(self, parts: EagleParts, target: Decoder, layers: list[int]) -> None:
        super().__init__(parts, target, first_qkv=False)
        config, at, streams = parts.config, parts.layer_prefix(0), len(layers) * self.target_width
        self.tapped_layers = layers
        self._fc = parts.linear({parts.name("fc"): self.width}, streams)
        self._streams_norm = None
        if config.get("norm_before_fc"):
            self._streams_norm = parts.norm(parts.name("input_norm"), streams)
        self._stream_norms = [
            parts.norm(parts.name(f"fc_norm.{index}"), self.target_width)
            for index in range(len(layers) if config.get("fc_norm") else 0)
        ]
        self._qkv = parts.halves(parts.qkv_sizes(at))
        self._embedding_norm = parts.norm(at + "input_layernorm")
        self._state_norm = parts.norm(at + "hidden_norm")
        self._norms_residual = bool(config.get("norm_before_residual"))
        norm = parts.norm(parts.name("norm"))
        self._output_norm = norm if config.get("norm_output") else None  # the next pass sees it
        self._final_norm = None if self._output_norm else norm
        parts.finish()

    def fuse(self, states: Tensor) -> Tensor:
        if self._streams_norm is not None:
            states = self._ops.normalize(states, self._streams_norm)
        for index, norm in enumerate(self._stream_norms):
            states = self._ops.normalize(states, norm, start=index * self.target_width)
        return self._ops.linear(states, self._fc)

    def finish(self, x: Tensor, attended: Tensor) -> Tensor:
        x = super().finish(x, attended)
        return x if self._output_norm is None else self._ops.normalize(x, self._output_norm)

    def _enter(self, embedded: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        ops = self._ops
        qkv = ops.linear(embedded, self._qkv[0], norm=self._embedding_norm)
        if self._norms_residual:
            state = ops.normalize(state, self._state_norm)
        norm = None if self._norms_residual else self._state_norm
        return state, ops.linear(state, self._qkv[1], norm=norm, residual=qkv)
