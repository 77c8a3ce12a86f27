"""The requests that a benchmark sends."""

import json
import random
from dataclasses import dataclass
from typing import Literal, NamedTuple

from paceline.cli.text_files import open_text
from paceline.exceptions import ConfigError
from paceline.server.args import option
from paceline.text.tokenizer import Tokenizer

_MIN_TURN_TOKENS = 4
_MAX_SHAREGPT_PROMPT, _MAX_SHAREGPT_TOTAL = 1024, 2048  # vLLM's, so that figures compare


class Work(NamedTuple):
    token_ids: list[int]
    output_len: int


@dataclass(kw_only=True)
class Workload:
    dataset_name: Literal["random", "sharegpt"] | None = option(
        None, "Default: sharegpt if --dataset-path is given, else random."
    )
    dataset_path: str | None = option(None, "A ShareGPT JSON file.")
    num_prompts: int = option(1000, "How many requests to send.")
    input_len: int = option(1024, "Tokens in a random prompt.", also=("--random-input-len",))
    output_len: int | None = option(
        None,
        "Tokens in an output. Default: 128, or the length of the dataset's reply.",
        also=("--random-output-len", "--sharegpt-output-len"),
    )
    random_range_ratio: float = option(0.0, "Random lengths vary by up to this share.")
    random_prefix_len: int = option(0, "Tokens that come before every random prompt.")

    def __post_init__(self) -> None:
        require_at_least(1, self, "num_prompts", "input_len", "output_len")
        require_at_least(0, self, "random_prefix_len")
        if not 0 <= self.random_range_ratio < 1:
            raise ConfigError("--random-range-ratio must be at least 0 and below 1.")
        if self.dataset_name and (self.dataset_name == "sharegpt") != bool(self.dataset_path):
            raise ConfigError("--dataset-name sharegpt and --dataset-path go together.")

    def draw(self, tokenizer: Tokenizer | None, vocab_size: int, seed: int) -> list[Work]:
        rng = random.Random(seed)
        if self.dataset_path is None:
            return self._random(ordinary_tokens(tokenizer, vocab_size), rng)
        if tokenizer is None:
            raise ConfigError("--dataset-path needs a tokenizer. Leave out --skip-tokenizer-init.")
        return self._sharegpt(self.dataset_path, tokenizer, rng)

    def _random(self, tokens: list[int], rng: random.Random) -> list[Work]:
        def varied(length: int) -> int:
            spread = int(length * self.random_range_ratio)
            return rng.randint(length - spread, length + spread)

        prefix = rng.choices(tokens, k=self.random_prefix_len)
        return [
            Work(
                prefix + rng.choices(tokens, k=varied(self.input_len)),
                varied(self.output_len or 128),
            )
            for _ in range(self.num_prompts)
        ]

    def _sharegpt(self, path: str, tokenizer: Tokenizer, rng: random.Random) -> list[Work]:
        exchanges = _first_exchanges(path)
        rng.shuffle(exchanges)
        usable: list[Work] = []
        for exchange in exchanges:
            prompt, reply = tokenizer.encode_batch(exchange, add_special_tokens=False)
            output_len = self.output_len or len(reply)
            if (
                min(len(prompt), len(reply)) >= _MIN_TURN_TOKENS
                and len(prompt) <= _MAX_SHAREGPT_PROMPT
                and len(prompt) + output_len <= _MAX_SHAREGPT_TOTAL
            ):
                usable.append(Work(prompt, output_len))
            if len(usable) == self.num_prompts:
                return usable
        raise ConfigError(f"{path} has {len(usable)} usable conversations. Lower --num-prompts.")


def ordinary_tokens(tokenizer: Tokenizer | None, vocab_size: int) -> list[int]:
    if tokenizer is None:
        return list(range(vocab_size))
    return sorted(set(range(min(vocab_size, len(tokenizer)))) - set(tokenizer.all_special_ids))


def require_at_least(least: int, options: object, *names: str) -> None:
    for name in names:
        if (value := getattr(options, name)) is not None and value < least:
            raise ConfigError(f"--{name.replace('_', '-')} must be at least {least}, not {value}.")


def _first_exchanges(path: str) -> list[list[str]]:
    with open_text(path) as file:
        try:
            conversations = [entry["conversations"] for entry in json.load(file)]
            pairs = [[turn["value"] for turn in turns[:2]] for turns in conversations]
            return [
                [text.encode(errors="replace").decode() for text in pair]
                for pair in pairs
                if len(pair) == 2
            ]
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            shape = '[{"conversations": [{"value": ...}, ...]}, ...]'
            raise ConfigError(f"{path} is not JSON of the form {shape}: {error!r}") from None
