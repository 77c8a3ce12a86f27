"""Grammars in the default backend, over a vocabulary of single bytes."""

from functools import lru_cache

from paceline.grammar.backends import BACKENDS
from paceline.grammar.errors import GrammarError
from paceline.grammar.host import compile_grammar
from paceline.grammar.vocabulary import Vocabulary

_EOS = 256
_INVISIBLE = bytes([*range(33), *range(127, 256)])
_CLOSERS = b'"]})>,'


class _Bytes:
    all_special_ids = (_EOS,)

    def __len__(self):
        return _EOS + 1

    def token_bytes(self, token_id):
        return b"<|end|>" if token_id == _EOS else bytes([token_id])

    def encode(self, text, add_special_tokens):
        return list(text.encode())


VOCABULARY = Vocabulary(_Bytes(), _EOS + 1, (_EOS,))
_GUIDANCE = BACKENDS["guidance"](VOCABULARY)


def translations(grammar):
    """By backend. One may refuse a grammar, but only with the error that a user can read."""
    found = {}
    for name, backend in BACKENDS.items():
        try:
            found[name] = backend.translate(grammar)
        except GrammarError as error:
            str(error).encode()
    return found


def compiled(grammar):
    """A factory of matchers, or None if the grammar is refused."""
    try:
        return compile_grammar(_GUIDANCE, grammar, VOCABULARY)
    except GrammarError as error:
        str(error).encode()
        return None


def walk(matcher, rng, likely=(b'"',), longest=300):
    """A random text that the masks allow. None at a library's limit, or if it grew too long."""
    text, wanted = bytearray(), b""
    try:
        while len(text) < longest:
            mask = matcher.allowed()
            allowed = _bytes_of(mask)
            if matcher.can_end() and (not allowed or rng.random() < 0.3):
                return text.decode()
            assert allowed, f"a dead end after {bytes(text)}"
            if not wanted or wanted[0] not in allowed:
                options = [word for word in likely if word and word[0] in allowed]
                options += [bytes([byte]) for byte in _CLOSERS if byte in allowed]
                is_free = not options or rng.random() < 0.4
                free = allowed + allowed.translate(None, _INVISIBLE) * 8
                wanted = bytes([rng.choice(free)]) if is_free else rng.choice(options)
            assert matcher.accept(wanted[0]), f"the mask allowed {wanted[:1]} after {text}"
            text, wanted = text + wanted[:1], wanted[1:]
    except GrammarError:
        pass
    return None


@lru_cache(1024)
def _bytes_of(mask):
    return bytes(byte for byte in range(_EOS) if mask >> byte & 1)


def accepts(matcher, text):
    return all(map(matcher.accept, text.encode())) and matcher.can_end()
