"""`BlockSettings`: what a DFlash or DSpark head's config.json says, whichever layout it has."""

from dataclasses import dataclass

from paceline.config.model import ModelConfig
from paceline.config.rope import FULL, SLIDING
from paceline.exceptions import ModelLoadError

BLOCK_METHODS = ("dflash", "dspark")

_ARCHITECTURES = ("DFlashDraftModel", "DSparkDraftModel", "Qwen3DSparkModel")
_MASK_FILE = "mask_embedding.pt"
# Fields by which other variants differ, each with the value at which it changes nothing.
_PLAIN = {
    "conv_kernel_size": None,  # DFlash2
    "selector_rank": None,
    "attention_sink_bias": False,  # MiMo's head
    "add_swa_attention_sink_bias": False,
    "attention_value_scale": 1,
    "is_neox_style": True,
    "use_aux_hidden_state": True,
    "markov_head_type": "vanilla",
}


@dataclass(frozen=True, kw_only=True)
class BlockSettings:
    """A block is a sequence's last token, the anchor, followed by masks."""

    tapped_layers: list[int]  # of the target, whose inputs it reads; one past the last is the end
    mask_token: int
    num_drafts: int | None  # that a block had in training
    anchor_drafts: bool  # whether each place guesses the next token, or a mask guesses its own
    markov_rank: int  # 0 without a Markov head
    windows: list[int | None]  # by layer
    are_causal: list[bool]  # by layer, within the block
    scales_embedding: bool  # as the target does, if it borrows the target's


def block_method(config: ModelConfig) -> str | None:
    """The method that a config in the original layout calls for, if either."""
    labels = " ".join([config.model_type, *config.architectures]).lower()
    if "dspark" in labels or _merged(config).get("markov_rank"):
        return "dspark"
    return "dflash" if "dflash" in labels or config.get("dflash_config") else None


def read_block_settings(method: str, config: ModelConfig) -> BlockSettings:
    """Refuses the variants that cannot run. The layer's fields are at the top of `config`."""
    is_original, config = config.get("speculators_model_type") is None, _merged(config)
    _refuse_variants(config, is_original)
    if is_original:  # it numbers a layer's output, and the speculators library its input
        tapped = [number + 1 for number in _listed(config, "target_layer_ids")]
    else:
        tapped = _listed(config, "aux_hidden_state_layer_ids")
    anchor_drafts = bool(config.get("sample_from_anchor", is_original and method == "dspark"))
    size = config.get("block_size") and config.size("block_size", least=2 - anchor_drafts)
    windows = _windows(config)
    if is_original:
        stated = config.get("is_causal", config.get("causal"))
        are_causal = [bool(x if stated is None else stated) for x in _listed_as_sliding(config)]
    else:
        sees_ahead = config.get("sliding_window_non_causal")
        are_causal = [window is not None and not sees_ahead for window in windows]
    return BlockSettings(
        tapped_layers=tapped,
        mask_token=config.size("mask_token_id", least=0),
        num_drafts=size - (not anchor_drafts) if size else None,
        anchor_drafts=anchor_drafts,
        markov_rank=config.size("markov_rank", least=0) if method == "dspark" else 0,
        windows=windows,
        are_causal=are_causal,
        scales_embedding=is_original,
    )


def _merged(config: ModelConfig) -> ModelConfig:
    """The original layout has some fields at the top, and some in a section."""
    return config.with_fields(**config.section("dflash_config").fields)


def _refuse_variants(config: ModelConfig, is_original: bool) -> None:
    advice = "Only plain DFlash and DSpark heads, with Qwen3's layers, can draft blocks."
    is_known = set(config.architectures) <= set(_ARCHITECTURES) and config.model_type == "qwen3"
    if is_original and not is_known:
        raise config.unsupported(advice)
    for name, plain in _PLAIN.items():
        if (value := config.get(name, plain)) != plain:
            raise ModelLoadError(f"{config.files.model} has {name} = {value!r}. {advice}")
    if config.files.probe(_MASK_FILE):
        raise ModelLoadError(f"{config.files.model} has a {_MASK_FILE}. {advice}")


def _listed(config: ModelConfig, name: str) -> list[int]:
    if not (numbers := config.integers(name, [])):
        raise config.bad_field(name, config.get(name), "a list of the target's layers")
    return numbers


def _listed_as_sliding(config: ModelConfig) -> list[bool]:
    kinds = config.layer_types((FULL, SLIDING)) or [FULL] * config.size("num_hidden_layers")
    return [kind == SLIDING for kind in kinds]


def _windows(config: ModelConfig) -> list[int | None]:
    """`use_swa` gives every layer a window, unless `layer_types` picks some."""
    slides = _listed_as_sliding(config)
    if config.get("use_swa") and not any(slides):
        slides = [True] * len(slides)
    name = "swa_window_size" if config.get("swa_window_size") else "sliding_window"
    return [config.size(name) if one else None for one in slides]
