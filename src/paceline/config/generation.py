"""generation_config.json: a model's sampling defaults and end-of-sequence ids."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from paceline.checks import did_you_mean, shown
from paceline.config.args import EngineArgs
from paceline.config.files import ModelFiles
from paceline.config.model import ModelConfig
from paceline.config.speech import read_speech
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
    "do_sample",
    "min_new_tokens",
    "stop_strings",
    "suppress_tokens",
    "bad_words_ids",
    "sequence_bias",
)
_RENAMED = {"max_new_tokens": "max_tokens", "min_new_tokens": "min_tokens", "stop_strings": "stop"}
# What transformers can do and the sampler cannot, each with the value that turns it off.
_UNSUPPORTED: dict[str, object] = {
    "num_beams": 1,
    "typical_p": 1,
    "top_h": None,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "min_length": 0,
    "no_repeat_ngram_size": 0,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "exponential_decay_length_penalty": None,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "begin_suppress_tokens": [],
    "guidance_scale": 1,
    "penalty_alpha": 0,
    "dola_layers": None,
    "token_healing": False,
    "watermarking_config": None,
}
_BANNED = -100.0  # the lowest logit_bias


@dataclass(frozen=True)
class GenerationConfig:
    sampling_defaults: dict[str, Any]  # by SamplingParams' names
    eos_token_ids: tuple[int, ...]
    whisper_settings: dict[str, Any] = field(default_factory=dict)  # for `WhisperTokens`

    @classmethod
    def load(cls, args: EngineArgs, model: ModelConfig) -> Self:
        own = model.files.read_json(_FILE)
        if args.generation_config in ("auto", "vllm"):
            chosen = own if args.generation_config == "auto" else {}
        else:
            chosen = _read_folder(args.generation_config)
        overrides = args.override_generation_config or {}
        for key in overrides:
            if key not in (*_SAMPLING_KEYS, *_UNSUPPORTED, "eos_token_id"):
                raise ConfigError(
                    f"override_generation_config cannot set {key!r}. It takes eos_token_id, "
                    f"{', '.join(_SAMPLING_KEYS)}.{did_you_mean(key, _SAMPLING_KEYS)}"
                )
        stated = [source.get("eos_token_id") for source in (overrides, chosen, own, model.fields)]
        eos = next((ids for ids in stated if ids is not None), None)
        if "temperature" in overrides:  # it wins over the file's choice of greedy decoding
            chosen = chosen | {"do_sample": None}
        eos_ids = eos if isinstance(eos, list) else [eos]
        settings, whisper_settings = chosen | overrides, {}
        if read_speech(model):  # these two hold for every request, and not as defaults
            whisper_settings = model.fields | own | settings
            settings |= {"suppress_tokens": None, "begin_suppress_tokens": None}
        return cls(
            _sampling_defaults(settings),
            # An id that the model cannot produce ends nothing.
            tuple(i for i in eos_ids if type(i) is int and 0 <= i < model.vocab_size),
            whisper_settings,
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
    for key, off in _UNSUPPORTED.items():
        if config.get(key) not in (None, off):
            raise _unsupported(key, config[key])
    stated = {key: config[key] for key in _SAMPLING_KEYS if config.get(key) is not None}
    if stated.pop("do_sample", True) is False:
        stated["temperature"] = 0.0
    if bias := _take_logit_bias(stated):
        stated["logit_bias"] = bias
    defaults = {_RENAMED.get(key, key): value for key, value in stated.items()}
    try:
        SamplingParams(**dict[str, Any](max_tokens=None) | defaults)
    except ValidationError as error:
        raise ConfigError(
            f"In the generation config, {error} Correct it with override_generation_config, "
            "or skip the model's defaults with generation_config='vllm'."
        ) from None
    return defaults


def _take_logit_bias(stated: dict[str, Any]) -> dict[int, float]:
    """Removes the keys that favour or ban tokens. Those for runs of several tokens are refused."""
    bias: dict[int, float] = {}
    for key in ("sequence_bias", "bad_words_ids", "suppress_tokens"):
        entries = stated.pop(key, [])
        for entry in entries if isinstance(entries, list) else [None]:
            match key, entry:
                case "sequence_bias", [[int(token)], int(amount) | float(amount)]:
                    bias[token] = min(max(amount, _BANNED), -_BANNED)
                case ("bad_words_ids", [int(token)]) | ("suppress_tokens", int(token)):
                    bias[token] = _BANNED
                case _:
                    raise _unsupported(key, entries)
    return bias


def _unsupported(key: str, value: object) -> ConfigError:
    return ConfigError(
        f"The generation config sets {key} to {shown(value)}, which is not supported. To go "
        f'without it, give override_generation_config {{"{key}": null}}.'
    )
