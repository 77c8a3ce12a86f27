"""What a grammar library must offer. Only a backend's constructor may import the library."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar, TypeAlias

from paceline.grammar.vocabulary import TokenSet, Vocabulary
from paceline.messages import GrammarSpec

# Most whitespace characters in a row between the parts of a JSON value.
MAX_WHITESPACE = 24


class Matcher(ABC):
    """One sequence's place in a grammar. It is never given an end-of-sequence token."""

    @abstractmethod
    def allowed(self) -> TokenSet:
        """The tokens that may come next. End-of-sequence tokens may be left out."""

    @abstractmethod
    def can_end(self) -> bool:
        """Whether the text so far is a whole match."""

    @abstractmethod
    def accept(self, token_id: int) -> bool:
        """Move past the token, or if it is not allowed, stay and return False."""

    @abstractmethod
    def rollback(self, count: int) -> None:
        """Undo the last `count` accepted tokens, which is at least 1."""


MatcherFactory: TypeAlias = Callable[[], Matcher]


class Backend(ABC):
    module: ClassVar[str]  # the library's import name
    install: ClassVar[str]  # the command that installs the library, for an error's message

    @abstractmethod
    def __init__(self, vocabulary: Vocabulary) -> None: ...

    @classmethod
    @abstractmethod
    def translate(cls, grammar: GrammarSpec) -> str:
        """The text for `compile`. It raises Unsupported for all that the library would ignore."""

    @abstractmethod
    def compile(self, grammar: GrammarSpec, translated: str) -> MatcherFactory: ...
