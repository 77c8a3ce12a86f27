"""The special tokens of Whisper's prompts and transcripts.

A prompt is `<|startoftranscript|>` and a header: a language, a task, and `<|notimestamps|>` unless
timestamps are wanted. A model for English alone has only the last. Earlier text may come first,
after `<|startofprev|>`.
"""

from collections.abc import Mapping
from typing import Any

from paceline import checks
from paceline.exceptions import ModelLoadError, ValidationError
from paceline.messages import TranscriptRules
from paceline.text.tokenizer import Tokenizer

_LEAST_MULTILINGUAL_VOCABULARY = 51865


class WhisperTokens:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int, settings: Mapping[str, Any]) -> None:
        """`settings` are the fields of generation_config.json."""
        special = tokenizer.get_added_vocab()

        def find(name: str) -> int:
            if not 0 <= (token := special.get(f"<|{name}|>", -1)) < vocab_size - 1:
                raise ModelLoadError(
                    f"The tokenizer of {tokenizer.name_or_path} has no <|{name}|> among the "
                    "model's ids. Give a Whisper model's own as `tokenizer`."
                )
            return token

        def listed(name: str) -> tuple[int, ...]:
            with checks.of_options():
                ids = checks.convert(name, settings.get(name) or [], list[int])
            return tuple(token for token in ids if 0 <= token < vocab_size)

        self.start, self._previous = find("startoftranscript"), find("startofprev")
        self.end_of_text, self._no_timestamps = find("endoftext"), find("notimestamps")
        self.no_speech, self.first_timestamp = self._no_timestamps - 1, self._no_timestamps + 1
        self._tasks = {task: find(task) for task in ("transcribe", "translate")}
        self.languages: dict[str, int] = {}  # by code; none in a model for English alone
        if settings.get("is_multilingual", vocab_size >= _LEAST_MULTILINGUAL_VOCABULARY):
            between = range(self.start + 1, min(self._tasks.values()))
            self.languages = {name[2:-2]: i for name, i in special.items() if i in between}
        latest, last = settings.get("max_initial_timestamp_index"), vocab_size - 1
        self._latest_start = latest if type(latest) is int and latest >= 0 else last
        self._suppressed = listed("suppress_tokens"), listed("begin_suppress_tokens")

    def find_language(self, given: Any) -> str:
        """The model's code for a language tag such as "pt" or "pt-BR"."""
        code = checks.short_text("language", given, 64).lower().partition("-")[0]
        if code not in (known := sorted(self.languages) or ["en"]):
            raise checks.wrong("language", f"one of {', '.join(known)}", given)
        return code

    def require_plain(self, text: list[int]) -> None:
        if any(token >= self.end_of_text for token in text):
            raise ValidationError(
                "The prompt holds one of Whisper's special tokens, such as <|en|>. Remove it.",
                parameter="prompt",
            )

    def prompt(self, earlier: list[int], language: str, task: str, timestamps: bool) -> list[int]:
        ids = [self._previous, *earlier, self.start] if earlier else [self.start]
        if self.languages:
            ids += self.languages[language], self._tasks[task]
        return ids if timestamps else [*ids, self._no_timestamps]

    def rules(self, prompt: list[int], timestamps: bool) -> TranscriptRules:
        """For a prompt that has `start`. An unfinished header is finished as transformers does.

        `timestamps` settles the one unclear case: an English model's prompt with no header.
        """
        rest = prompt[len(prompt) - prompt[::-1].index(self.start) :]
        header: list[tuple[int, ...]] = []
        if self.languages:
            header = [tuple(self.languages.values()), (self._tasks["transcribe"],)]
        given = 0
        while given < min(len(rest), len(header)) and self.start < rest[given] < self._previous:
            given += 1
        missing, opening = [], rest[given:]
        if not opening and (given < len(header) or not (header or timestamps)):
            missing = [*header[given:], (self._no_timestamps,)]
        return TranscriptRules(
            header=tuple(missing),
            opening=tuple(token for token in opening if token != self._no_timestamps),
            has_timestamps=not missing and self._no_timestamps not in opening,
            suppressed=self._suppressed[0],
            suppressed_first=self._suppressed[1],
            end_of_text=self.end_of_text,
            first_timestamp=self.first_timestamp,
            latest_start=self._latest_start,
        )
