"""The keys of the option `speculative_config`, and the three options that abbreviate it."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal

from msgspec import Meta

from paceline import checks
from paceline.config.option_types import Size, Text, quantization, read_keys, read_with
from paceline.exceptions import ConfigError

if TYPE_CHECKING:
    from paceline.config.args import EngineArgs

METHODS = ("none", "ngram", "draft_model", "eagle", "eagle3", "mtp", "dflash", "dspark", "suffix")
MAX_DRAFT_LENGTH = 32

_NGRAM_NAMES = ("ngram", "[ngram]", "ngram_gpu")
_NGRAM_KEYS = ("prompt_lookup_min", "prompt_lookup_max")
_SUFFIX_KEYS = (
    "suffix_decoding_max_tree_depth",
    "suffix_decoding_max_cached_requests",
    "suffix_decoding_corpus_tokens",
    "suffix_decoding_max_spec_factor",
    "suffix_decoding_min_token_prob",
)
_MODEL_KEYS = ("model", "revision", "quantization", "draft_sample_method")
_SHORTCUTS = {
    "spec_method": "method",
    "spec_model": "model",
    "spec_tokens": "num_speculative_tokens",
}


def read_method(name: str, value: Any) -> str:
    if isinstance(value, str) and value.endswith("_mtp"):  # vLLM has such a name for each family
        return "mtp"
    return checks.choice(name, "ngram" if value in _NGRAM_NAMES else value, METHODS)


def _read_one_rank(name: str, value: Any) -> int:
    if checks.integer(name, value, 1) > 1:
        raise ConfigError(
            f"{name} must be 1: a drafter's split follows from its kind. Leave it out."
        )
    return 1


DraftLength = Annotated[int, Meta(ge=1, le=MAX_DRAFT_LENGTH)]
_MatchLength = Annotated[int, Meta(ge=1, le=64)]


@dataclass
class _Keys:
    method: str | None = read_with(read_method)
    model: Text | None = None
    revision: Text | None = None
    num_speculative_tokens: DraftLength | None = None
    adaptive: bool | None = None
    prompt_lookup_min: _MatchLength | None = None
    prompt_lookup_max: _MatchLength | None = None
    suffix_decoding_max_tree_depth: _MatchLength | None = None
    suffix_decoding_max_cached_requests: Annotated[int, Meta(ge=0)] | None = None
    suffix_decoding_corpus_tokens: Annotated[int, Meta(ge=0, le=2**26)] | None = None
    # These two have no effect, in vLLM either.
    suffix_decoding_max_spec_factor: Annotated[float, Meta(ge=0)] | None = None
    suffix_decoding_min_token_prob: Annotated[float, Meta(ge=0, le=1)] | None = None
    max_model_len: Size | None = None
    quantization: str | None = read_with(quantization)
    draft_tensor_parallel_size: int | None = read_with(_read_one_rank)
    draft_sample_method: Literal["greedy", "probabilistic"] | None = None
    rejection_sample_method: Literal["standard"] | None = None
    index_share_for_mtp_iteration: bool | None = None  # no effect: each draft chooses for itself


def read_speculative_config(name: str, value: Any) -> dict[str, Any] | None:
    return read_keys(name, value, _Keys) or None


def combine(args: "EngineArgs") -> dict[str, Any]:
    """The keys that are set, checked against each other. Empty if speculation is off."""
    keys = dict(args.speculative_config or {})
    for option, key in _SHORTCUTS.items():
        value = getattr(args, option)
        if value is not None and keys.setdefault(key, value) != value:
            raise ConfigError(f"{option} differs from speculative_config.{key}. Set only one.")
    if not keys or keys.get("method") == "none":
        return {}
    if keys.get("model") in _NGRAM_NAMES and keys.setdefault("method", "ngram") == "ngram":
        del keys["model"]
    if keys.get("method") != "suffix":
        _refuse(keys, _SUFFIX_KEYS, "any method but suffix")
    if keys.get("method") == "suffix":
        _refuse(keys, (*_MODEL_KEYS, *_NGRAM_KEYS), "the method suffix")
    elif keys.get("method") == "ngram":
        _refuse(keys, _MODEL_KEYS, "the method ngram, which has no model")
        _settle_lookup(keys)
    elif keys.get("method") == "mtp" and keys.get("model", args.model) == args.model:
        keys.pop("model", None)
        _refuse(keys, (*_NGRAM_KEYS, "revision", "quantization"), "a checkpoint's own MTP head")
    elif "model" in keys:
        _refuse(keys, _NGRAM_KEYS, "a drafter with a model")
    else:
        raise ConfigError(
            "speculative_config needs a drafter. Set its key model, or its key method to one "
            "that has no model, such as 'ngram' or 'mtp'."
        )
    if args.logits_processors:
        raise ConfigError(
            "logits_processors cannot be used with speculative_config: a processor's state "
            "cannot be rolled back when a draft is rejected. Leave one of them out."
        )
    return keys


def _refuse(keys: dict[str, Any], unfit: tuple[str, ...], method: str) -> None:
    for key in unfit:
        if key in keys:
            raise ConfigError(f"speculative_config.{key} does not apply to {method}. Leave it out.")


def _settle_lookup(keys: dict[str, Any]) -> None:
    """One bound alone sets the other."""
    shortest = keys.setdefault("prompt_lookup_min", keys.get("prompt_lookup_max", 5))
    longest = keys.setdefault("prompt_lookup_max", shortest)
    if shortest > longest:
        raise ConfigError(
            f"speculative_config.prompt_lookup_min is {shortest}, but must be at most "
            f"prompt_lookup_max, which is {longest}."
        )
