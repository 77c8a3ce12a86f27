"""The keys of the option `speculative_config`, and the three options that abbreviate it."""

from typing import TYPE_CHECKING, Any

from paceline.config import values
from paceline.exceptions import ConfigError

if TYPE_CHECKING:
    from paceline.config.args import EngineArgs

METHODS = ("ngram", "draft_model", "eagle", "eagle3")
MAX_DRAFT_LENGTH = 32

_NGRAM_NAMES = ("ngram", "[ngram]", "ngram_gpu")
_NGRAM_KEYS = ("prompt_lookup_min", "prompt_lookup_max")
_MODEL_KEYS = ("model", "revision", "quantization", "draft_sample_method")
_SHORTCUTS = {
    "spec_method": "method",
    "spec_model": "model",
    "spec_tokens": "num_speculative_tokens",
}


def read_method(name: str, value: Any) -> str:
    return values.choice(name, "ngram" if value in _NGRAM_NAMES else value, METHODS)


def _one_of(*choices: str) -> values.Reader:
    return lambda name, value: values.choice(name, value, choices)


def _unsplit(name: str, value: Any) -> int:
    if values.integer(1)(name, value) > 1:
        raise ConfigError(f"{name} must be 1: every rank holds the whole drafter. Leave it out.")
    return 1


read_length = values.integer(1, MAX_DRAFT_LENGTH)

_READERS: dict[str, values.Reader] = {
    "method": read_method,
    "model": values.text,
    "revision": values.text,
    "num_speculative_tokens": read_length,
    "adaptive": values.flag,
    "prompt_lookup_min": values.integer(1, 64),
    "prompt_lookup_max": values.integer(1, 64),
    "max_model_len": values.size,
    "quantization": values.quantization,
    "draft_tensor_parallel_size": _unsplit,
    "draft_sample_method": _one_of("greedy", "probabilistic"),
    "rejection_sample_method": _one_of("standard"),
}


def read_speculative_config(name: str, value: Any) -> dict[str, Any] | None:
    entries = values.json_object(name, {} if value == "" else value)
    for key in entries:
        values.choice(f"Each key of {name}", key, tuple(_READERS))
    given = {key: entry for key, entry in entries.items() if entry is not None}
    return {key: _READERS[key](f"{name}.{key}", entry) for key, entry in given.items()} or None


def combine(args: "EngineArgs") -> dict[str, Any]:
    """The keys that are set, checked against each other. Empty if speculation is off."""
    keys = dict(args.speculative_config or {})
    for option, key in _SHORTCUTS.items():
        value = getattr(args, option)
        if value is not None and keys.setdefault(key, value) != value:
            raise ConfigError(f"{option} differs from speculative_config.{key}. Set only one.")
    if not keys:
        return keys
    if keys.get("model") in _NGRAM_NAMES and keys.setdefault("method", "ngram") == "ngram":
        del keys["model"]
    if keys.get("method") == "ngram":
        _refuse(keys, _MODEL_KEYS, "the method ngram, which has no model")
        _settle_lookup(keys)
    elif "model" in keys:
        _refuse(keys, _NGRAM_KEYS, "a drafter with a model")
    else:
        raise ConfigError(
            "speculative_config needs a drafter. Set its key model, or its key method to 'ngram'."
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
