"""The requests that a benchmark sends."""

import json
import random
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Annotated, Literal, NamedTuple, TypeVar

import msgspec

from paceline.cli.text_files import open_text
from paceline.exceptions import ConfigError
from paceline.server.args import option
from paceline.text.tokenizer import Tokenizer

T = TypeVar("T")

_DATA_SETS = ("random", "sharegpt", "custom", "prefix-repetition")
_MIN_TURN_TOKENS = 4
_MAX_SHAREGPT_PROMPT, _MAX_SHAREGPT_TOTAL = 1024, 2048  # vLLM's, so that figures compare


class Work(NamedTuple):
    token_ids: list[int]
    output_len: int
    text: str | None = None  # if the data set has the exact text to send


class _CustomLine(msgspec.Struct):
    prompt: str
    output_tokens: Annotated[int, msgspec.Meta(ge=1)] | None = None


@dataclass(kw_only=True)
class Workload:
    dataset_name: Literal["random", "sharegpt", "custom", "prefix_repetition"] | None = option(
        None, "Default: sharegpt if --dataset-path is given, else random."
    )
    dataset_path: str | None = option(
        None, "A ShareGPT JSON file, or for custom, lines of JSON with a prompt."
    )
    num_prompts: int = option(1000, "How many requests to send.")
    input_len: int = option(1024, "Tokens in a random prompt.", also=("--random-input-len",))
    output_len: int | None = option(
        None,
        "Tokens in an output. Default: 128; for sharegpt, as in its reply; for custom, 256, "
        "and -1 reads each line's output_tokens.",
        also=tuple(f"--{name}-output-len" for name in _DATA_SETS),
    )
    random_range_ratio: float = option(0.0, "Random lengths vary by up to this share.")
    random_prefix_len: int = option(0, "Tokens that come before every random prompt.")
    prefix_repetition_prefix_len: int = option(256, "Tokens in each shared prefix.")
    prefix_repetition_suffix_len: int = option(256, "Tokens of its own that follow in a prompt.")
    prefix_repetition_num_prefixes: int = option(10, "How many prefixes the prompts share.")
    skip_chat_template: bool = option(False, "Send a custom prompt as it is, and not as a chat.")
    disable_shuffle: bool = option(False, "Keep the data set's order.")

    def __post_init__(self) -> None:
        self.dataset_name = self.dataset_name or ("sharegpt" if self.dataset_path else "random")
        require_at_least(1, self, "num_prompts", "input_len", "prefix_repetition_num_prefixes")
        require_at_least(1, self, "prefix_repetition_suffix_len")
        require_at_least(0, self, "random_prefix_len", "prefix_repetition_prefix_len")
        if (self.dataset_name, self.output_len) != ("custom", -1):
            require_at_least(1, self, "output_len")
        if not 0 <= self.random_range_ratio < 1:
            raise ConfigError("--random-range-ratio must be at least 0 and below 1.")
        if (self.dataset_name in ("sharegpt", "custom")) != bool(self.dataset_path):
            raise ConfigError("--dataset-name sharegpt or custom, and --dataset-path, go together.")

    def draw(self, tokenizer: Tokenizer | None, vocab_size: int, seed: int) -> list[Work]:
        """It uses only those of the tokenizer's methods that transformers' has too."""
        rng = random.Random(seed)
        if not self.dataset_path:
            make = self._random if self.dataset_name == "random" else self._repeating
            return make(ordinary_tokens(tokenizer, vocab_size), rng)
        if tokenizer is None:
            raise ConfigError("--dataset-path needs a tokenizer. Leave out --skip-tokenizer-init.")
        read = self._custom if self.dataset_name == "custom" else self._sharegpt
        return read(self.dataset_path, tokenizer, rng)

    def _shuffled(self, items: list[T], rng: random.Random) -> list[T]:
        if not self.disable_shuffle:
            rng.shuffle(items)
        return items

    def _repeating(self, tokens: list[int], rng: random.Random) -> list[Work]:
        count = min(self.prefix_repetition_num_prefixes, self.num_prompts)
        prefixes = [rng.choices(tokens, k=self.prefix_repetition_prefix_len) for _ in range(count)]
        prompts = [
            prefixes[index * count // self.num_prompts]
            + rng.choices(tokens, k=self.prefix_repetition_suffix_len)
            for index in range(self.num_prompts)
        ]
        return [Work(prompt, self.output_len or 128) for prompt in self._shuffled(prompts, rng)]

    def _custom(self, path: str, tokenizer: Tokenizer, rng: random.Random) -> list[Work]:
        """A file that is too short is repeated."""
        lines, work = self._shuffled(_custom_lines(path), rng), []
        for line in islice(cycle(lines), self.num_prompts):
            text, length = line.prompt, self.output_len or 256
            if length == -1 and not (length := line.output_tokens or 0):
                raise ConfigError(f"With an output length of -1, {path} needs output_tokens.")
            if not self.skip_chat_template:
                chat = [{"role": "user", "content": text}]
                text = tokenizer.apply_chat_template(
                    chat, add_generation_prompt=True, tokenize=False
                )
            token_ids = tokenizer.encode(text, add_special_tokens=self.skip_chat_template)
            work.append(Work(token_ids, length, text))
        return work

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
        exchanges = self._shuffled(_first_exchanges(path), rng)
        usable: list[Work] = []
        for exchange in exchanges:
            prompt, reply = tokenizer(exchange, add_special_tokens=False)["input_ids"]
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


def _custom_lines(path: str) -> list[_CustomLine]:
    with open_text(path) as file:
        try:
            lines = [msgspec.json.decode(line, type=_CustomLine) for line in file if line.strip()]
        except (ValueError, msgspec.DecodeError) as error:
            raise ConfigError(
                f'{path} is not lines of the form {{"prompt": ...}}: {error}'
            ) from None
    if not lines:
        raise ConfigError(f"{path} holds no prompts.")
    return lines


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
