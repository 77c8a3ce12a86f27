"""Prepares a text for a pooling model as sentence-transformers does."""

import re
from itertools import takewhile
from typing import Any

from paceline import checks
from paceline.config.pooling import Pooling
from paceline.text.tokenizer import Tokenizer

# A template that mentions one of these expects a message's content as a list of typed parts.
_READS_PARTS = re.compile(r"""content\[0]|message\.content\[|\.type|'type'|"type\"""")


class PoolingText:
    """Adds one of the model's prompts, and its chat template if it embeds messages."""

    def __init__(self, pooling: Pooling, tokenizer: Tokenizer, prompt_name: str | None) -> None:
        name = pooling.default_prompt_name if prompt_name is None else prompt_name
        if name and name not in pooling.prompts:
            names = ", ".join(map(repr, ["", *pooling.prompts]))
            raise checks.wrong("prompt_name", f"one of this model's: {names}", name)
        self._pooling, self._tokenizer = pooling, tokenizer
        self._prompt = pooling.prompts[name] if name else ""
        self.uses_template = pooling.message_format is not None  # it then adds the special tokens

    def complete(self, text: str) -> str:
        """The text to tokenize."""
        if not self.uses_template:
            return self.cased(self._prompt + text)
        roles = [("system", self._prompt)] * bool(self._prompt) + [("user", text)]
        messages = [{"role": role, "content": self._content(words)} for role, words in roles]
        options: dict[str, Any] = self._pooling.template_options | {"tokenize": False}
        return str(self._tokenizer.apply_chat_template(messages, **options))

    def cased(self, text: str) -> str:
        return text.lower() if self._pooling.lower_case else text

    def num_unpooled_tokens(self) -> int:
        """How many leading tokens are the prompt, if it is left out of the pooled vector."""
        if self._pooling.pools_prompt or self.uses_template or not self._prompt:
            return 0
        ids = self._tokenizer.encode(self.cased(self._prompt))
        return len(ids) - any(last in self._tokenizer.all_special_ids for last in ids[-1:])

    def template_ending(self) -> list[int]:
        """The tokens that the template puts after any text. The last is often the pooled one."""
        samples = self._tokenizer.encode_batch([*map(self.complete, ("a", "b c 1"))], False)
        backwards = zip(*map(reversed, samples), strict=False)
        return [token for token, _ in takewhile(lambda pair: pair[0] == pair[1], backwards)][::-1]

    def _content(self, text: str) -> Any:
        kind = self._pooling.message_format
        if kind == "auto" and _READS_PARTS.search(self._tokenizer.get_chat_template()):
            kind = "structured"
        return [{"type": "text", "text": text}] if kind == "structured" else text
