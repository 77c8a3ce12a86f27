"""SigLIP, which takes squares of one size. Idefics 3 joins a unit's patches; Gemma 3 pools them."""

import math

import numpy as np
import torch

from paceline.models.decoder import Decoder
from paceline.models.layers import Attention, Block, Forward, Mlp, Norm, Scope
from paceline.models.layers.feed_forward import read_activation
from paceline.models.layers.vision import PatchPositions, Rearranged, SegmentAttention, pool_rows
from paceline.models.layers.weights import unsplit
from paceline.models.towers.base import Patches, Tower, placeholder, vision_scope
from paceline.platforms.tensors import Tensor

_DEFAULTS = {"intermediate_size": 3072, "num_hidden_layers": 12, "image_size": 224}


class _Siglip(Tower):
    def __init__(self, model: Scope, at: Scope, merge: int) -> None:
        super().__init__(model, at.config.size("patch_size"), merge)
        self.frame_side = at.config.size("image_size")
        self._side = self.frame_side // self.patch
        if not self._side or self._side % merge:
            expected = f"a multiple of {merge} patches"
            raise at.config.bad_field("image_size", self.frame_side, expected)
        self.max_frame_rows = (self._side // merge) ** 2
        self.probe = (at / "embeddings.position_embedding.weight").name
        self.embedding = self.convolution(at / "embeddings.patch_embedding", bias=True)
        self.positions = PatchPositions(self.probe, self._side**2, at.width)
        self.blocks = [_block(one) for one in at.blocks("encoder.layers")]
        self.norm = _norm(at / "post_layernorm")

    def states(self, patches: Patches, step: Forward, places: np.ndarray) -> Tensor:
        """`places` is each patch's line and column among the learned positions."""
        self.plan(step, patches.lengths)
        x = self.embedding(self.pixels(patches.data, step), step)
        x = self.positions.add_to(x, step, places[:, :1] * self._side + places[:, 1:])
        for block in self.blocks:
            x = block(x, step)
        return self.norm(x, step)


class Idefics3Tower(_Siglip):
    def __init__(self, model: Scope, decoder: Decoder) -> None:
        sizes = {"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32}
        at = vision_scope(model, "vision_model", **_DEFAULTS, **sizes)
        super().__init__(model, at, model.config.size("scale_factor", 2))
        self.placeholders = {"image": placeholder(model, "image", 128257)}
        connector = model / "connector.modality_projection.proj"
        self.projection = unsplit(connector, model.width, at.width * self.merge**2)

    def encode(self, patches: Patches, step: Forward) -> list[Tensor]:
        # A patch takes the position in whose share of the side it starts. That is reckoned in
        # float32, as in training, so a side that is no power of two repeats some positions.
        starts = patches.places.astype(np.float32) * (1 / patches.sizes.astype(np.float32))
        edges = torch.arange(1 / self._side, 1, 1 / self._side).numpy()
        x = self.states(patches, step, np.searchsorted(edges, starts, side="right"))
        return [self.projection(step.ops.fold_rows(x, self.merge**2), step)]


class Gemma3Tower(_Siglip):
    is_two_way = True

    def __init__(self, model: Scope, decoder: Decoder) -> None:
        sizes = {"hidden_size": 768, "num_attention_heads": 12, "patch_size": 16}
        at = vision_scope(model, "vision_tower", **_DEFAULTS, **sizes)
        side = at.config.size("image_size") // at.config.size("patch_size")
        rows = model.config.size("mm_tokens_per_image", 256)
        super().__init__(model, at, max(side // math.isqrt(rows), 1))
        if rows != self.max_frame_rows:
            raise model.config.bad_field("mm_tokens_per_image", rows, f"a square that fits {side}")
        self.placeholders = {"image": placeholder(model, "image", 262144)}
        projector = model / "multi_modal_projector"
        eps = at.config.number("layer_norm_eps", 1e-6)
        self.pooled_norm = Norm(projector / "mm_soft_emb_norm", at.width, eps=eps, offset=1.0)
        matrix = (projector / "mm_input_projection_weight").name
        self.projection = Rearranged(matrix, (at.width, model.width), torch.t)
        for layer in decoder.find(Attention):
            layer.is_two_way = True

    def encode(self, patches: Patches, step: Forward) -> list[Tensor]:
        x = pool_rows(self.states(patches, step, patches.places), step, self.merge**2)
        return [self.projection(x, step, self.pooled_norm)]


def _block(at: Scope) -> Block:
    return Block(
        SegmentAttention(at / "self_attn", _norm(at / "layer_norm1"), output="out_proj"),
        Mlp(
            at / "mlp",
            _norm(at / "layer_norm2"),
            activation=read_activation(at, "gelu_tanh", "gelu"),
            bias=True,
            up=("fc1",),
            down="fc2",
        ),
    )


def _norm(at: Scope) -> Norm:
    return Norm(at, eps=at.config.number("layer_norm_eps", 1e-6), centers=True)
