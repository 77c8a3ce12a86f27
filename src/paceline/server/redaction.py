"""An error's message without what it quotes of a request, for the log.

A message may hold a prompt, a tool's name or a library's complaint about either, in quotes or not.
So nothing is picked out for removal. What is kept is what paceline's own code spells: its phrases,
and between them a few of its words and short numbers. A new message is therefore safe as written.
"""

import asyncio
import re
import sys
from collections.abc import Iterable, Iterator
from importlib.machinery import SourceFileLoader
from itertools import groupby
from types import CodeType

_LEFT_OUT = "…"
_MAX_CHARS = 500
_MAX_GAP_WORDS, _MAX_GAP_DIGITS = 12, 15
_PHRASE_CHARS = range(8, 200)
_QUOTED = re.compile(r"""(?<!\w)['"].*['"]""", re.S)
_WORD = re.compile(r"\w+")
_PROSE = re.compile(r"\b[A-Za-z]+ +[A-Za-z]+ +[A-Za-z]+\b")  # ours would have been a phrase
# Those of msgspec and Starlette. Like any constant in the package, they are found where they stand.
_LIBRARY_WORDS = (
    *("Object missing required field", "Object contains unknown field", "Invalid enum value"),
    *("JSON is malformed", "Input data was truncated", "Invalid value", " of length "),
    *("Not Found", "Method Not Allowed"),
    *("Expected", "got", "at", "int", "float", "str", "bool", "null", "array", "object"),
)


class Redactor:
    def __init__(self) -> None:
        self._phrases: list[str] = []
        self._words: set[str] = set()
        self._modules: set[str] = set()
        self._num_imported = 0
        self._lock = asyncio.Lock()

    async def redact(self, message: str) -> str:
        """The result is one printable line. The code is read at the first call, in a thread."""
        async with self._lock:
            if self._num_imported != len(sys.modules):
                await asyncio.to_thread(self._read_new_modules)
        text = _QUOTED.sub(_LEFT_OUT, message)[:_MAX_CHARS]
        is_ours = [char == _LEFT_OUT for char in text]
        for phrase in self._phrases:
            if phrase in text:
                start = text.find(phrase)
                is_ours[start : start + len(phrase)] = [True] * len(phrase)
        parts = []
        for is_phrase, run in groupby(zip(is_ours, text, strict=True), key=lambda pair: pair[0]):
            part = "".join(char for _, char in run)
            parts.append(part if is_phrase or self.is_plain(part) else _LEFT_OUT)
        return re.sub(f"{_LEFT_OUT}+", _LEFT_OUT, "".join(parts))

    def is_plain(self, text: str) -> bool:
        """Whether it is only a few of our own words, such as a field's name, and counts."""
        words = _WORD.findall(text)
        if not (text.isascii() and text.isprintable()) or _PROSE.search(text):
            return False
        is_short = len(words) <= _MAX_GAP_WORDS and sum(map(str.isdigit, text)) <= _MAX_GAP_DIGITS
        return is_short and all(
            word in self._words or (word.isdigit() and len(word) < 8) for word in words
        )

    def _read_new_modules(self) -> None:
        modules = dict(sys.modules)
        self._num_imported = len(modules)
        texts: set[str] = set()
        for name, module in modules.items():
            if name.startswith("paceline.") and name not in self._modules:
                self._modules.add(name)
                loader = getattr(module, "__loader__", None)
                if isinstance(loader, SourceFileLoader):
                    texts.update(_strings([loader.get_code(loader.name)]))
        for text in filter(str.isprintable, texts):
            if " " in text and len(text) in _PHRASE_CHARS:
                self._phrases.append(text)
            elif len(text) < _PHRASE_CHARS.start or text.isidentifier():
                self._words.update(_WORD.findall(text))


def _strings(constants: Iterable[object]) -> Iterator[str]:
    """Those of an f-string are its literal parts."""
    for constant in constants:
        if isinstance(constant, str):
            yield constant
        elif isinstance(constant, CodeType):
            yield from _strings(constant.co_consts)
        elif isinstance(constant, tuple | frozenset):
            yield from _strings(constant)
