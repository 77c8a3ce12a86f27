"""Pixtral, the tower of Mistral Small 3.1 and its successors: Llama's block, over any size."""

from functools import partial

from paceline.models.decoder import Decoder
from paceline.models.layers import Block, Forward, Mlp, Norm, Scope
from paceline.models.layers.attention import head_sizes
from paceline.models.layers.feed_forward import read_activation
from paceline.models.layers.vision import Rearranged, SegmentAttention
from paceline.models.layers.weights import unsplit
from paceline.models.towers.base import (
    CLIP_COLOURS,
    Patches,
    Tower,
    patch_rotary,
    placeholder,
    vision_scope,
)
from paceline.platforms.tensors import Tensor

_DEFAULTS = {
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "patch_size": 16,
}
_norm = partial(Norm, eps=1e-5)


class PixtralTower(Tower):
    def __init__(self, model: Scope, decoder: Decoder) -> None:
        at, config = vision_scope(model, "vision_tower", **_DEFAULTS), model.config
        at.config.require(model_type="pixtral")
        config.require(vision_feature_layer=-1)
        merge = config.size("spatial_merge_size", 2)
        super().__init__(model, at.config.size("patch_size"), merge, **CLIP_COLOURS)
        self.placeholders = {"image": placeholder(model, "image", 10)}
        self.probe = (at / "patch_conv.weight").name
        self.embedding = self.convolution(at / "patch_conv", bias=False)
        self.first_norm = _norm(at / "ln_pre")
        self.rotary = patch_rotary(at, head_sizes(at)[2], 1e4, alternates=True)
        self.blocks = list(map(_block, at.blocks("transformer.layers")))

        projector, width = model / "multi_modal_projector", at.width
        usual = 1e-5 if config.get("text_model_type") == "ministral3" else 1e-6
        eps = config.number("rms_norm_eps", usual)
        self.norm = Norm(projector / "norm", width, eps=eps)
        self.merger = Rearranged(  # its inputs are stored by feature, and then by patch
            (projector / "patch_merger.merging_layer.weight").name,
            (width, width * merge**2),
            lambda matrix: matrix.reshape(width, width, -1).transpose(1, 2),
        )
        bias = bool(config.get("multimodal_projector_bias"))
        activation = read_activation(model, "gelu", "gelu_tanh", field="projector_hidden_act")
        self.up = unsplit(projector / "linear_1", model.width, width, bias, activation)
        self.down = unsplit(projector / "linear_2", model.width, model.width, bias)

    def encode(self, patches: Patches, step: Forward) -> list[Tensor]:
        self.plan(step, patches.lengths)
        step.angles = self.rotary.angles(step, step.ops.upload(patches.places))
        x = self.first_norm(self.embedding(self.pixels(patches.data, step), step), step)
        for block in self.blocks:
            x = block(x, step)
        x = self.merger(step.ops.fold_rows(self.norm(x, step), self.merge**2), step)
        return [self.down(self.up(x, step), step)]


def _block(at: Scope) -> Block:
    activation = read_activation(at, "gelu_gate", "silu_gate", "gelu_tanh_gate")
    return Block(
        SegmentAttention(at / "attention", _norm(at / "attention_norm"), bias=False),
        Mlp(at / "feed_forward", _norm(at / "ffn_norm"), activation=activation),
    )
