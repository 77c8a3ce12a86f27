"""Gemma 4's towers. The small models clip each projection, and the unified one has no blocks."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from paceline.models.decoder import Decoder
from paceline.models.layers import Attention, Block, Forward, Layer, Mlp, Norm, Scope
from paceline.models.layers.attention import head_sizes
from paceline.models.layers.base import Module
from paceline.models.layers.feed_forward import read_activation
from paceline.models.layers.vision import (
    ColumnMap,
    PatchPositions,
    Rearranged,
    SegmentAttention,
    pool_rows,
)
from paceline.models.layers.weights import BareNorm, unsplit
from paceline.models.loading.loader import Loader
from paceline.models.towers.base import Patches, Tower, patch_rotary, placeholder, vision_scope
from paceline.ops import apply_gates
from paceline.platforms.tensors import Tensor

_DEFAULTS = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 16,
    "num_attention_heads": 12,
    "num_key_value_heads": 12,
    "head_dim": 64,
}


class _Gemma4(Tower):
    max_frame_rows = 1120  # the largest of the processor's budgets

    def __init__(self, model: Scope, decoder: Decoder, at: Scope, patch: int, merge: int) -> None:
        super().__init__(model, patch, merge, do_normalize=False)
        self.placeholders = {"image": placeholder(model, "image", 258880)}
        self.is_two_way = model.config.get("use_bidirectional_attention") == "vision"
        for layer in decoder.find(Attention):
            layer.is_two_way = layer.cache.spec.window is not None
        self.norm = BareNorm(at / "norm")
        projection = model / "embed_vision.embedding_projection"
        self.projection = unsplit(projection, model.width, at.width)


class Gemma4Tower(_Gemma4):
    def __init__(self, model: Scope, decoder: Decoder) -> None:
        at = vision_scope(model, "vision_tower", **_DEFAULTS)
        config, embedder = at.config, at / "patch_embedder"
        sizes = config.size("patch_size", 16), config.size("pooling_kernel_size", 3)
        super().__init__(model, decoder, at, *sizes)
        self._longest = config.size("position_embedding_size", 10240)
        self.probe = (embedder / "position_embedding_table").name
        matrix, shape = (embedder / "input_proj.weight").name, (at.width, 3 * self.patch**2)
        self.embedding = Rearranged(matrix, shape, torch.positive, padded_inputs=self.pixels.width)
        self.positions = PatchPositions(self.probe, 2, self._longest, at.width)
        self.rotary = patch_rotary(at, head_sizes(at)[2], 100.0)
        self.blocks = list(map(_block, at.blocks("encoder.layers")))

        def standardize(loader: Loader) -> tuple[Any, ...]:
            names = (f"{at.name}.std_{name}" for name in ("scale", "bias"))
            scale, bias = (loader.tensor(name, at.width).float() for name in names)
            return scale * at.width**0.5, -bias * scale, -math.inf, math.inf

        self.standardize = None
        if config.get("standardize"):
            self.standardize = ColumnMap(at.width, standardize, at.name)
        else:  # the model multiplies by sqrt(width) before the norm, and scaling eps is the same
            self.norm = BareNorm(at / "norm", eps=config.number("rms_norm_eps", 1e-6) / at.width)

    def encode(self, patches: Patches, step: Forward) -> list[Tensor]:
        self.plan(step, patches.lengths)
        places = patches.places[:, ::-1].copy()  # the column comes first here
        step.angles = self.rotary.angles(step, step.ops.upload(places))
        x = self.embedding(self.pixels(patches.data, step), step)
        rows = np.minimum(places, self._longest - 1) + np.array([0, self._longest])
        x = self.positions.add_to(x, step, rows)
        for block in self.blocks:
            x = block(x, step)
        x = pool_rows(x, step, self.merge**2)
        if self.standardize is not None:
            x = self.standardize(x, step)
        return [self.projection(x, step, self.norm)]

    def _pixel_map(self, model: Scope, defaults: dict[str, Any]) -> tuple[np.ndarray, np.ndarray]:
        scale, shift = super()._pixel_map(model, defaults)
        return 2 * scale, 2 * shift - 1


class Gemma4UnifiedTower(_Gemma4):
    """A whole unit is one patch, which goes through one projection."""

    def __init__(self, model: Scope, decoder: Decoder) -> None:
        at = vision_scope(model, "embed_vision")
        config = at.config
        at = at.with_fields(hidden_size=config.size("mm_embed_dim", 3840))
        patch = config.size("patch_size", 16) * config.size("pooling_kernel_size", 3)
        model = model.with_defaults(use_bidirectional_attention="vision")
        super().__init__(model, decoder, at, patch, 1)
        if (size := 3 * patch**2) != self.pixels.width:  # a norm would see the padding
            raise config.bad_field("patch_size", config.get("patch_size"), "a multiple of 8")
        self._longest, self.probe = config.size("mm_posemb_size", 1120), f"{at.name}.pos_embedding"
        self.norms = [
            Norm(at / name, width, eps=1e-5, centers=True)
            for name, width in (("patch_ln1", size), ("patch_ln2", None), ("pos_norm", None))
        ]
        self.embedding = unsplit(at / "patch_dense", at.width, size, has_bias=True)
        self.positions = PatchPositions(self.probe, self._longest, 2, at.width)

    def encode(self, patches: Patches, step: Forward) -> list[Tensor]:
        before, after, last = self.norms
        x = after(self.embedding(self.pixels(patches.data, step), step, before), step)
        rows = 2 * np.minimum(patches.places[:, ::-1], self._longest - 1) + np.arange(2)
        return [self.projection(last(self.positions.add_to(x, step, rows), step), step, self.norm)]


def _block(at: Scope) -> Block:
    is_clipped = bool(at.config.get("use_clipped_linears"))
    norm = Norm(at / "pre_feedforward_layernorm")
    output_norm = Norm(at / "post_feedforward_layernorm")
    if is_clipped:
        return Block(_ClippedAttention(at), _ClippedMlp(at / "mlp", norm, output_norm))
    mlp = Mlp(
        at / "mlp",
        norm,
        activation=read_activation(at, "gelu_tanh_gate", "silu_gate", field="hidden_activation"),
        output_norm=output_norm,
        up=("gate_proj.linear", "up_proj.linear"),
        down="down_proj.linear",
    )
    return Block(_Attention(at), mlp)


class _Attention(SegmentAttention):
    def __init__(self, at: Scope) -> None:
        super().__init__(
            at / "self_attn",
            Norm(at / "input_layernorm"),
            bias=False,
            has_head_norms=True,
            output_norm=Norm(at / "post_attention_layernorm"),
            scale=1.0,
            qkv=("q_proj.linear", "k_proj.linear", "v_proj.linear"),
            output="o_proj.linear",
        )
        # Each half of a head has its own pairs, but the kernels pair the halves of a whole head.
        dim, turned = self.spec.head_dim, self.spec.num_heads + self.spec.num_kv_heads
        order = torch.arange(dim).view(2, 2, -1).transpose(0, 1).flatten()
        rows = torch.arange(sum(self.qkv.outputs.values())).view(-1, dim)
        rows[:turned] = rows[:turned, order]
        self.qkv = replace(self.qkv, order=rows.flatten())
        for norm in self.head_norms[:2]:
            norm.order = order


class _ClippedAttention(_Attention):
    """Its projections are not fused, since each has limits of its own."""

    def __init__(self, at: Scope) -> None:
        super().__init__(at)
        assert self.qkv.order is not None
        sizes = self.qkv.outputs
        self.parts = [
            _Clipped(at.named(name.removesuffix(".linear")), size, at.width, rows - rows.min())
            for (name, size), rows in zip(
                sizes.items(), torch.split(self.qkv.order, [*sizes.values()]), strict=True
            )
        ]
        self.last = _Clipped(at / "self_attn.o_proj", at.width, self.output.inputs)
        self._width = sum(sizes.values())
        del self.qkv, self.output

    def __call__(self, x: Tensor, step: Forward) -> Tensor:
        ops, start = step.ops, 0
        qkv = ops.new_activations(x.shape[0], self._width)
        for projection in self.parts:
            ops.copy_columns(qkv, part := projection(x, step, self.norm), start)
            start += part.shape[1]
        assert self.output_norm is not None
        y = self.last(self.attend(qkv, step), step)
        return ops.normalize(y, self.output_norm.packed, residual=x)


class _ClippedMlp(Layer):
    def __init__(self, at: Scope, norm: Norm, output_norm: Norm) -> None:
        read_activation(at, "gelu_tanh", field="hidden_activation")
        inner = at.config.size("intermediate_size")
        self.norm, self.output_norm, self.multiply = norm, output_norm, apply_gates
        self.gate, self.up = (_Clipped(at / f"{x}_proj", inner, at.width) for x in ("gate", "up"))
        self.down = _Clipped(at / "down_proj", at.width, inner)

    def __call__(self, x: Tensor, step: Forward) -> Tensor:
        tensors = self.up(x, step, self.norm), self.gate(x, step, self.norm)
        inner = self.multiply(step.ops, *tensors, start=0, run=1, function="gelu_tanh")
        return step.ops.normalize(self.down(inner, step), self.output_norm.packed, residual=x)


class _Clipped(Module):
    """A projection that keeps its inputs and its outputs within stored limits."""

    def __init__(
        self, at: Scope, outputs: int, inputs: int, order: torch.Tensor | None = None
    ) -> None:
        def limits(side: str, width: int) -> ColumnMap:
            def read(loader: Loader) -> tuple[Any, ...]:
                names = [f"{at.name}.{side}_{end}" for end in ("min", "max")]
                return 1, 0, *map(loader.tensor, names)

            return ColumnMap(width, read, at.name)

        self.before, self.after = limits("input", inputs), limits("output", outputs)
        self.linear = replace(unsplit(at / "linear", outputs, inputs), order=order)

    def __call__(self, x: Tensor, step: Forward, norm: Norm | None = None) -> Tensor:
        """With a norm, it leaves `x` as it is."""
        if norm is not None:
            step.ops.copy_columns(copy := step.ops.new_activations(*x.shape), x)
            x = norm(copy, step)
        return self.after(self.linear(self.before(x, step), step), step)
