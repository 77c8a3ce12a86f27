"""How a model writes its calls, as data.

Whitespace in a layout's text shows only where some may stand. The one exception is `padding`.
"""

import re
import secrets
import string
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from functools import lru_cache
from typing import Literal, TypeAlias

from paceline.text.reply.literals import JSON, Dialect

# What a tokenizer may hold as one special token: <|a|>, </a> or [A]. The private-use characters
# are left out, since they stand for slots.
TAG = re.compile(r"""<\|[^|<>\n]{1,60}\|>|<[^<>\n"'=\ue000-\ue00f]{1,60}>|\[/?[A-Z][A-Z_ ]+\]""")
KEY = "\ue004"  # in `Parameters.after`, the parameter's name again
SHORT_ID_CHARS = 9  # Mistral's templates refuse any other id in a history

# Where whitespace is free: at line breaks, beside a tag or JSON's punctuation, and between tags.
_GAP = re.compile(
    r"""\s*\n\s*|\s+(?=[<{}\[\]])|(?<=[>{}\[\],:])\s+"""
    r"""|(?<=>)(?=<)|(?<=\{)(?=")|(?<=")(?=:)|(?<=\[)(?=\{)|(?<=\})(?=[\],}])"""
)


class Slot(Enum):
    NAME = "\ue000"
    ID = "\ue001"  # an id or a count, which the model chooses
    ARGUMENTS = "\ue002"


@dataclass(frozen=True)
class CallObject:
    """A JSON object that has the tool's name and its arguments under these keys."""

    name: str = "name"
    arguments: str = "arguments"
    others: tuple[str, ...] = ()  # more keys that the model writes, such as an id

    def head(self, name: str) -> str:
        """With no marker, the text at which a call has begun."""
        return f'"{self.name}": "{name}", "{self.arguments}":'


@dataclass(frozen=True)
class Maybe:
    """Text that may be left out, with the slot that follows it."""

    text: str
    slot: Slot | None = None


Part: TypeAlias = str | Slot | CallObject | Maybe


@dataclass(frozen=True)
class Parameters:
    """Arguments that are written one by one: `before`, a name, `between`, a value, `after`."""

    before: str
    between: str
    after: str = ""
    separator: str = ""
    is_bare: bool = True  # whether strings have no quotes, and end at `after`
    padding: tuple[str, str] = ("", "")  # around a bare value, and no part of it
    labels: tuple[tuple[str, str], ...] = ()  # for a type other than string, its own `between`
    item: str = ""  # if set, containers nest as parameters, and an array's have this name

    def closer(self, key: str) -> str:
        return self.after.replace(KEY, key)


@dataclass(frozen=True)
class Layout:
    """One way to write calls: `opener`, `begin`, calls with `between` among them, and `end`."""

    opener: str  # matched to the letter. With none, an object or the reply's start leads a call.
    call: tuple[Part, ...]
    end: str = ""
    begin: str = ""
    between: str | None = None  # None: each call has an opener and an end of its own
    parameters: Parameters | None = None  # None: the arguments are one literal
    dialect: Dialect = JSON
    may_omit_end: bool = False
    stop: str = ""  # a token after the last call that ends the turn
    is_stray: bool = False  # models write it, but a forced call does not

    @property
    def lead(self) -> str:
        """The text at which a reader starts to look for a call."""
        return self.opener or ("{" if isinstance(self.call[0], CallObject) else "")

    @property
    def is_marked(self) -> bool:
        """Whether the opener says by itself that a call follows, as it is never ordinary text."""
        return self.opener.startswith("<") or TAG.search(self.opener) is not None

    def head(self, name: str) -> tuple[str, tuple[Part, ...]] | None:
        """With no marker, a call has begun at a tool's name and the text on both sides of it.

        Returns that text, and the rest of the call.
        """
        match self.call:
            case [Slot.NAME, str(text), *rest] if self.opener or TAG.match(text):
                if first := "".join(pieces(text)[:1]):
                    rest.insert(0, text.lstrip().removeprefix(first))
                return self.opener + self.begin + name + (first or text), tuple(rest)
        return None

    def texts(self) -> Iterator[str]:
        yield from (self.opener, self.begin, self.between or "", self.end, self.stop)
        yield self.dialect.quote
        for part in self.call:
            if isinstance(part, str | Maybe):
                yield part if isinstance(part, str) else part.text
        if (parameters := self.parameters) is not None:
            yield from (parameters.before, parameters.between, parameters.after)


@dataclass(frozen=True)
class Markup:
    """A model's format. Of layouts with the same opener, only the first is constrained."""

    layouts: tuple[Layout, ...]
    # "named": functions.NAME:0, as the model wrote it. Its template has no other place for a name.
    ids: Literal["long", "short", "named"] = "long"

    @property
    def markers(self) -> tuple[str, ...]:
        """All text in which a tokenizer may have special tokens."""
        texts = (text for layout in self.layouts for text in layout.texts())
        return tuple(dict.fromkeys(filter(None, texts)))

    def new_id(self) -> str:
        if self.ids != "short":
            return f"call_{secrets.token_hex(12)}"
        alphabet = string.ascii_letters + string.digits
        return "".join(secrets.choice(alphabet) for _ in range(SHORT_ID_CHARS))


@lru_cache(maxsize=1024)
def pieces(text: str) -> tuple[str, ...]:
    """The runs of a layout's text among which any whitespace may stand."""
    return tuple(filter(None, _GAP.split(text.strip())))
