"""Lets a special token stand for its own text, in a grammar that names it."""

from paceline.grammar.backends.base import Matcher
from paceline.grammar.vocabulary import TokenSet, Vocabulary


class SpecialMarkers(Matcher):
    """A marker such as [TOOL_CALLS] is then the same to the grammar, whole or spelled out."""

    def __init__(self, inner: Matcher, spellings: dict[int, list[int]], eos_ids: set[int]) -> None:
        self._inner = inner
        self._spellings = spellings
        self._eos_ids = eos_ids
        self._sizes: list[int] = []  # how many of the inner matcher's tokens each of ours is

    def allowed(self) -> TokenSet:
        allowed = self._inner.allowed()
        for token_id, spelling in self._spellings.items():
            if self._accept_all(spelling):
                if token_id not in self._eos_ids or self._inner.can_end():
                    allowed |= 1 << token_id
                self._inner.rollback(len(spelling))
        return allowed

    def can_end(self) -> bool:
        return self._inner.can_end()

    def accept(self, token_id: int) -> bool:
        for spelling in self._spellings.get(token_id), [token_id]:
            if spelling and self._accept_all(spelling):
                self._sizes.append(len(spelling))
                return True
        return False

    def rollback(self, count: int) -> None:
        self._inner.rollback(sum(self._sizes[-count:]))
        del self._sizes[-count:]

    def _accept_all(self, token_ids: list[int]) -> bool:
        for count, token_id in enumerate(token_ids):
            if not self._inner.accept(token_id):
                if count:
                    self._inner.rollback(count)
                return False
        return True


def spellings_of_specials(vocabulary: Vocabulary, source: str) -> dict[int, list[int]]:
    """For each special token whose text is in `source`, that text in ordinary tokens."""
    unescaped = source.replace('\\"', '"')  # Gemma's <|"|>, in JSON
    named = vocabulary.specials_in(f"{source}\n{unescaped}".encode())
    spellings = {i: vocabulary.spell(vocabulary.pieces[i]) for i in named}
    return {i: ids for i, ids in spellings.items() if vocabulary.join(ids) == vocabulary.pieces[i]}
