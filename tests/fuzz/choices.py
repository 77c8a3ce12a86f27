"""A fuzzer's bytes, read as choices. Past the last byte, each choice is the first option."""

import random
from itertools import pairwise

INPUT_BYTES = 384

_ODD_CHARACTERS = "\x00\x1f\x7f\x85\xa0\u2028\ufeff\ufffd٣²é雨🙂\U0010ffff"
_NUMBERS = (0, 1, 2, 3, -1, 10, 0.5, -2.5, 1.0, 1e-7, 1e21, 2**53 + 1, 2**63, 10**400)


class Choices:
    def __init__(self, data):
        self._bytes = iter(data)

    def below(self, count):
        """For a count of up to 256."""
        return next(self._bytes, 0) % count

    def one_in(self, count):
        return self.below(count) == count - 1

    def pick(self, options):
        return options[self.below(len(options))]

    def some(self, make, most, least=0):
        return [make() for _ in range(least + self.below(most - least + 1))]

    def character(self):
        return self.pick(_ODD_CHARACTERS) if self.one_in(8) else chr(self.below(128))

    def text(self, fragments, most, least=0):
        """Mostly of the fragments, which are what the parser looks for."""

        def piece():
            return self.character() if self.one_in(6) else self.pick(fragments)

        return "".join(self.some(piece, most, least))

    def number(self):
        return self.pick(_NUMBERS)

    def value(self, words, depth=2):
        """Any JSON value."""
        kinds = [
            lambda: None,
            lambda: self.one_in(2),
            self.number,
            lambda: self.text(words, 2),
            lambda: self.some(lambda: self.value(words, depth - 1), 2),
            lambda: dict(self.some(lambda: (self.pick(words), self.value(words, depth - 1)), 3)),
        ]
        return self.pick(kinds if depth > 0 else kinds[:4])()

    def cut(self, sequence):
        """The sequence in pieces, of which some may be empty."""
        if len(sequence) < 400 and self.one_in(4):
            return [sequence[at : at + 1] for at in range(len(sequence))]
        cuts = sorted(self.some(lambda: self.below(256) * (len(sequence) + 1) // 256, 6))
        return [sequence[start:end] for start, end in pairwise([0, *cuts, len(sequence)])]

    def damaged(self, text, fragments):
        """With some parts cut out, put in, or repeated until slow code would show."""
        for _ in range(self.below(4)):
            at, new = self.below(256) * (len(text) + 1) // 256, self.text(fragments, 3)
            new *= 2000 if self.one_in(64) and self.one_in(8) and len(text) < 1000 else 1
            text = text[:at] + new + text[at + self.pick((0, 0, 1, 9, len(text))) :]
        return text

    def generator(self):
        """For a long run of choices that coverage could not guide."""
        return random.Random(self.below(256))
