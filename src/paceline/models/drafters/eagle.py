"""EAGLE and EAGLE-3 heads: a layer or two that guess the target's next state, and so its token."""

from abc import abstractmethod
from collections.abc import Sequence

from paceline.config import ModelConfig
from paceline.exceptions import ConfigError
from paceline.models.decoder import Decoder
from paceline.models.drafters.base import ChainHead, halves
from paceline.models.drafters.separate import SeparateHead, check_width
from paceline.models.layers import Attention, Forward, Mlp, Norm, Scope
from paceline.models.loading.checkpoint import Checkpoint, Naming
from paceline.platforms.tensors import Batch, LayerCache, Tensor

# The original layout, the speculators library's, and HASS's.
_NAMING = Naming(
    renames={
        r"^model\.": "",
        r"^(midlayer|transformer)\.": "layers.0.",
        r"^fusion_fc\.": "fc.",
        r"^embedding_layernorm\.": "embed_layernorm.",
        r"^pre_lm_head_layernorm\.": "lm_head_layernorm.",
    },
    foreign=("t2d", "verifier"),
)


def check_fit(method: str, head: ModelConfig, target: ModelConfig) -> None:
    """Reads no weights."""
    check_width(head, "target_hidden_size" if method == "eagle3" else "hidden_size", target)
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


class EagleHead(SeparateHead, ChainHead):
    def __init__(
        self, config: ModelConfig, target_config: ModelConfig, target: Decoder, stored: Checkpoint
    ) -> None:
        super().__init__(config, target_config, target, stored, _NAMING)

    def _declare(self, at: Scope, target_config: ModelConfig) -> None:
        # The speculators layout often has the target's count, from whose config it was copied.
        if at.config.get("speculators_model_type") and not self._has(at / "layers.1.mlp.up_proj"):
            at = at.with_fields(num_hidden_layers=1)
        self.attentions = [self._attention(block) for block in at.blocks()]
        self.mlps = [self._mlp(block) for block in at.blocks()]
        self._declare_join(at, target_config)

    @abstractmethod
    def _declare_join(self, at: Scope, target_config: ModelConfig) -> None:
        """Add the weights that join the target's states to the embedding."""

    @abstractmethod
    def _enter(self, embedded: Tensor, state: Tensor, step: Forward) -> tuple[Tensor, Tensor]:
        """The residual stream and the projections that the first layer attends with."""

    def attend(
        self, token_ids: Tensor, state: Tensor, batch: Batch, caches: Sequence[LayerCache]
    ) -> tuple[Tensor, Tensor]:
        step = self.begin(batch, caches)
        x, qkv = self._enter(self.embed(token_ids), state, step)
        attended = self.attentions[0].attend(qkv, step)
        for number, attention in enumerate(self.attentions[1:]):
            x = self._finish_block(number, x, attended)
            attended = attention.attend(attention.project(x, step), step)
        return x, attended

    def finish(self, x: Tensor, attended: Tensor) -> Tensor:
        return self._finish_block(-1, x, attended)

    def _finish_block(self, number: int, x: Tensor, attended: Tensor) -> Tensor:
        step = self.begin()
        return self.mlps[number](self.attentions[number].output.add_to(x, attended, step), step)

    def _attention(self, block: Scope) -> Attention:
        at, norm = block / "self_attn", block / "input_layernorm"
        return Attention(
            at,
            Norm(norm) if block.index else None,  # each kind of head has its own first norm
            bias=self._has(at / "q_proj", "bias"),
            output_bias=self._has(at / "o_proj", "bias"),
            head_norm=Norm if self._has(at / "q_norm") else None,
        )

    def _mlp(self, block: Scope) -> Mlp:
        bias = self._has(block / "mlp.up_proj", "bias")
        return Mlp(block / "mlp", Norm(block / "post_attention_layernorm"), bias=bias)

    def _optional_norm(self, at: Scope) -> Norm | None:
        return Norm(at) if self._has(at) else None


class Eagle(EagleHead):
    """The two outer norms are those of HASS, a variant."""

    def _declare_join(self, at: Scope, target_config: ModelConfig) -> None:
        first = self.attentions[0]
        first.norm = self._optional_norm(at / "layers.0.input_layernorm")
        first.norm = first.norm or self._optional_norm(at / "hidden_layernorm")
        self.embedding_fc, self.state_fc = halves(self._fc(at, self.width))
        self.embedding_norm = self._optional_norm(at / "embed_layernorm")
        self.final_norm = self._optional_norm(at / "lm_head_layernorm")

    def fuse(self, states: Tensor) -> Tensor:
        return self._target.normalized(states)

    def _enter(self, embedded: Tensor, state: Tensor, step: Forward) -> tuple[Tensor, Tensor]:
        x = self.embedding_fc(embedded, step, self.embedding_norm)
        x = self.state_fc(state, step, residual=x)
        return x, self.attentions[0].project(x, step)


class Eagle3(EagleHead):
    def _declare_join(self, at: Scope, target_config: ModelConfig) -> None:
        config, first = at.config, self.attentions[0]
        self.tapped_layers = layers = tapped_layers(config, target_config)
        streams = len(layers) * self.target_width
        self.fc = self._fc(at, streams)
        self.input_norm = Norm(at / "input_norm", streams) if config.get("norm_before_fc") else None
        self.stream_norms = [
            Norm(at / f"fc_norm.{index}", self.target_width)
            for index in range(len(layers) if config.get("fc_norm") else 0)
        ]
        first.qkv, self.state_qkv = halves(first.qkv)
        first.norm = Norm(at / "layers.0.input_layernorm")
        self.state_norm = Norm(at / "layers.0.hidden_norm")
        self._norms_residual = bool(config.get("norm_before_residual"))
        # With norm_output, the next pass sees the normed state too, and not just the logits.
        norm = Norm(at / "norm")
        self.output_norm = norm if config.get("norm_output") else None
        self.final_norm = None if self.output_norm else norm

    def fuse(self, states: Tensor) -> Tensor:
        step = self.begin()
        if self.input_norm is not None:
            states = self.input_norm(states, step)
        for index, norm in enumerate(self.stream_norms):
            states = step.ops.normalize(states, norm.packed, start=index * self.target_width)
        return self.fc(states, step)

    def finish(self, x: Tensor, attended: Tensor) -> Tensor:
        x = super().finish(x, attended)
        return x if self.output_norm is None else self.output_norm(x, self.begin())

    def _enter(self, embedded: Tensor, state: Tensor, step: Forward) -> tuple[Tensor, Tensor]:
        qkv = self.attentions[0].project(embedded, step)
        if self._norms_residual:
            state = self.state_norm(state, step)
        norm = None if self._norms_residual else self.state_norm
        return state, self.state_qkv(state, step, norm, qkv)
