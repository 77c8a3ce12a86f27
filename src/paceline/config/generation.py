"""generation_config.json: a model's sampling defaults and end-of-sequence ids."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from paceline.config.args import EngineArgs
from paceline.config.files import ModelFiles
from paceline.config.model import ModelConfig
from paceline.config.values import did_you_mean
from paceline.exceptions import ConfigError, ValidationError
from paceline.sampling_params import SamplingParams

_FILE = "generation_config.json"
_SAMPLING_KEYS = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
    "max_new_tokens",
    "skip_special_tokens",
)


@dataclass(frozen=True)
class GenerationConfig:
    sampling_defaults: dict[str, Any]  # by SamplingParams' names
    eos_token_ids: tuple[int, ...]

    @classmethod
    def load(cls, args: EngineArgs, model: ModelConfig) -> Self:
        own = model.files.read_json(_FILE)
        if args.generation_config in ("auto", "vllm"):
            chosen = own if args.generation_config == "auto" else {}
        else:
            chosen = _read_folder(args.generation_config)
        overrides = args.override_generation_config or {}
        for key in overrides:
            if key not in (*_SAMPLING_KEYS, "eos_token_id"):
                raise ConfigError(
                    f"override_generation_config cannot set {key!r}. It takes eos_token_id, "
                    f"{', '.join(_SAMPLING_KEYS)}.{did_you_mean(key, _SAMPLING_KEYS)}"
                )
        stated = [source.get("eos_token_id") for source in (overrides, chosen, own, model.fields)]
        eos = next((ids for ids in stated if ids is not None), None)
        eos_ids = eos if isinstance(eos, list) else [eos]
        return cls(
            _sampling_defaults(chosen | overrides),
            # An id that the model cannot produce ends nothing.
            tuple(i for i in eos_ids if type(i) is int and 0 <= i < model.vocab_size),
        )

    def ending_ids(self, tokenizer_eos: int | None, vocab_size: int) -> tuple[int, ...]:
        """The first is the EOS proper; the others end a sequence as stop tokens do."""
        first = () if tokenizer_eos is None or tokenizer_eos >= vocab_size else (tokenizer_eos,)
        return tuple(dict.fromkeys(first + self.eos_token_ids))


def _read_folder(folder: str) -> dict[str, Any]:
    if not (Path(folder).expanduser() / _FILE).is_file():
        raise ConfigError(
            f"generation_config must be 'auto', 'vllm' or a folder that holds {_FILE}, "
            f"but got {folder!r}."
        )
    return ModelFiles(folder).read_json(_FILE)


def _sampling_defaults(config: dict[str, Any]) -> dict[str, Any]:
    defaults = {key: config[key] for key in _SAMPLING_KEYS if config.get(key) is not None}
    if "max_new_tokens" in defaults:
        defaults["max_tokens"] = defaults.pop("max_new_tokens")
    try:
        SamplingParams(**defaults)
    except ValidationError as error:
        raise ConfigError(
            f"In the generation config, {error} Correct it with override_generation_config, "
            "or skip the model's defaults with generation_config='vllm'."
        ) from None
    return defaults
