"""Reads a schema's pattern, in the syntax that JavaScript, Python and Rust share, and a bit more.

Those three disagree on such things as whether `é` is a `\\w`. The standard has JavaScript's
reading, in which it is not. A wide reading matches whatever any of them does.
"""

import re
import unicodedata
from collections.abc import Callable
from functools import cache, lru_cache
from itertools import groupby

from paceline.grammar.errors import Unsupported
from paceline.grammar.regular.expressions import (
    ANY,
    ASCII,
    DIGIT,
    Ahead,
    Anchor,
    Chars,
    Expression,
    chars,
    choice,
    one_of,
    repeat,
    sequence,
)

_LETTERS = chars([(65, 90), (97, 122)])
_SPACES = one_of(" \t\n\r\f\v")
_OTHER_SPACES = chars([(0x1C, 0x1F), (0x2000, 0x200A)]) | one_of(
    "\x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000\ufeff"
)
_WORD = _LETTERS | DIGIT | one_of("_")
_CONTROLS = dict(zip("nrtfv0", "\n\r\t\f\v\0", strict=True))
# Python has no table of these properties, and Zod's emoji needs them. Each is a part of the whole.
_EMOJI = {
    "Extended_Pictographic": chars([(0x1F300, 0x1F321), (0x1F324, 0x1F393), (0x1F39E, 0x1F3F0)])
    | chars([(0x1F400, 0x1F4FD), (0x1F4FF, 0x1F53D), (0x1F5FA, 0x1F64F), (0x1F680, 0x1F6C5)])
    | chars([(0x1F90C, 0x1F93A), (0x1F93C, 0x1F945), (0x1F947, 0x1F9FF)])
    | one_of("☀☁☔☕☹☺⚠⚡⚽✅✈✌✔✨❄❌❓❗❤⭐"),
    "Emoji_Component": chars([(0x1F1E6, 0x1F1FF), (0x1F3FB, 0x1F3FF)]) | one_of("\u200d\ufe0f"),
    "Regional_Indicator": chars([(0x1F1E6, 0x1F1FF)]),
}
_CATEGORY = r"[LMNPSZC]|L[ultmo]|M[nce]|N[dlo]|P[cdseifo]|S[mcko]|Z[slp]|C[cfo]"


class Unreadable(Unsupported):
    """The pattern may be sound, but it cannot be made a plain expression here."""

    def __init__(self, feature: str) -> None:
        super().__init__(f"A pattern in the JSON schema {feature}. Simplify the pattern.")


@lru_cache(1024)
def parse(pattern: str, is_wide: bool = False) -> Expression:
    return _whole(_Parser(pattern, is_wide), is_wide)


def parse_parts(parts: list[str]) -> Expression:
    """The last of them. `(?7)` stands for the one of that index, which is read only once."""

    @cache
    def part(index: int) -> Expression:
        return _whole(_Parser(parts[index], False, part), False)

    return part(-1)


def _whole(parser: "_Parser", is_wide: bool) -> Expression:
    node = parser.choice(is_wide, "")
    if not parser.take(r"\Z"):
        raise Unreadable("has a parenthesis with no partner")
    return node


class _Parser:
    """Within it, `is_wide` turns over at each negation: whether doubt should add characters."""

    def __init__(
        self, pattern: str, is_wide: bool, part: Callable[[int], Expression] | None = None
    ) -> None:
        self._pattern = pattern
        self._part = part
        self._is_wide = is_wide
        self._place = 0

    def take(self, regex: str) -> re.Match[str] | None:
        if found := _compiled(regex).match(self._pattern, self._place):
            self._place = found.end()
        return found

    def choice(self, is_wide: bool, flags: str) -> Expression:
        options: list[list[Expression]] = [[]]
        while not self.take(r"(?=\))|\Z"):
            if self.take(r"\|"):
                options.append([])
            elif found := self.take(r"\(\?([isu]*)(?:-([is]+))?\)"):
                flags = _changed(flags, found)
            else:
                options[-1].append(self._repeated(self._atom(is_wide, flags)))
        return choice(*(sequence(*parts) for parts in options))

    def _repeated(self, node: Expression) -> Expression:
        if found := self.take(r"([*+?])\??"):
            return repeat(node, int(found[1] == "+"), 1 if found[1] == "?" else None)
        if found := self.take(r"\{(\d{1,9})(,(\d{0,9}))?\}\??"):
            most = found[3] if found[2] else found[1]
            return repeat(node, int(found[1]), int(most) if most else None)
        return node

    def _atom(self, is_wide: bool, flags: str) -> Expression:
        if self._part and (found := self.take(r"\(\?(\d+)\)")):
            return self._part(int(found[1]))
        if found := self.take(r"\(\?([=!])"):
            is_positive = found[1] == "="
            return Ahead(self._group(is_wide == is_positive, flags), is_positive)
        if found := self.take(r"\(\?([isu]*)(?:-([is]+))?:"):
            return self._group(is_wide, _changed(flags, found))
        if self.take(r"\((?:\?P?<\w+>|(?!\?))"):
            return self._group(is_wide, flags)
        if found := self.take(r"(\^|\\A)|\$|\\[Zz]"):
            return Anchor(is_start=bool(found[1]))
        if found := self.take(r"\(\?.{0,2}|[*+?]|\{[\d,]+\}|\\[bB]"):
            raise Unreadable(f"has {found[0]!r}, which cannot be enforced there")
        if self.take(r"\."):
            return ANY if "s" in flags else ~one_of("\n" if is_wide else "\n\r\u2028\u2029")
        if self.take(r"\[\^"):
            return ~self._class(not is_wide, flags)
        if self.take(r"\["):
            return self._class(is_wide, flags)
        return _cased(self._item(is_wide), is_wide, flags)

    def _group(self, is_wide: bool, flags: str) -> Expression:
        node = self.choice(is_wide, flags)
        if not self.take(r"\)"):
            raise Unreadable("has a parenthesis with no partner")
        return node

    def _class(self, is_wide: bool, flags: str) -> Chars:
        ranges: list[tuple[int, int]] = []
        # A `]` at the start is a member if another follows. Otherwise it is JavaScript's `[^]`.
        if self.take(r"\](?=(?:\\.|[^\[\]\\])*\])"):
            ranges += one_of("]").ranges
        while not self.take(r"\]"):
            if found := self.take(r"\[:\^?\w+:\]|&&\["):
                raise Unreadable(f"has {found[0]!r} in a class, which cannot be enforced")
            first = self._item(is_wide)
            if isinstance(first, int) and self.take(r"-(?!\]|\\[dwspDWSP])"):
                last = self._item(is_wide)
                if not isinstance(last, int) or last < first:
                    raise Unreadable("has a range of characters that ends before it begins")
                ranges.append((first, last))
            else:
                ranges += [(first, first)] if isinstance(first, int) else first.ranges
        return _cased(chars(ranges), is_wide, flags)

    def _item(self, is_wide: bool) -> int | Chars:
        """One character's code, or the class that an escape names."""
        if found := self.take(rf"\\([dwsDWS])|\\([pP])(?:\{{({_CATEGORY})\}}|([LMNPSZC]))"):
            letter = found[1] or found[2]
            is_wide ^= letter.isupper()
            name = found[1].lower() if found[1] else found[3] or found[4]
            if name == "s":
                members = _SPACES | _OTHER_SPACES if is_wide else _SPACES
            elif is_wide and self._is_wide:
                members = _members(name, 128) | ~ASCII
            else:
                members = _members(name, 0x110000)
            return ~members if letter.isupper() else members
        if not is_wide and (found := self.take(rf"\\p\{{({'|'.join(_EMOJI)})\}}")):
            return _EMOJI[found[1]]
        if found := self.take(r"\\u([dD][89abAB]@@)\\u([dD][c-fC-F]@@)"):
            return 0x10000 + (int(found[1], 16) % 1024 << 10) + int(found[2], 16) % 1024
        if found := self.take(r"\\(?:[xu]\{(@{1,8})\}|x(@@)|u(@{4})|U(@{8}))"):
            return int("".join(filter(None, found.groups())), 16)
        if found := self.take(r"\\([nrtfv]|0(?!\d))"):
            return ord(_CONTROLS[found[1]])
        if found := self.take(r"\\([^0-9A-Za-z])|([^\\])"):
            return ord(found[0][-1])
        if found := self.take(r"\\.(?:\{\w{1,40}\})?"):
            raise Unreadable(f"has {found[0]}, which cannot be enforced")
        raise Unreadable("ends in a class or an escape")


@cache
def _compiled(regex: str) -> re.Pattern[str]:
    """`@` stands for a hexadecimal digit."""
    return re.compile(regex.replace("@", "[0-9a-fA-F]"), re.DOTALL | re.ASCII)


def _changed(flags: str, group: re.Match[str]) -> str:
    return "".join({*flags, *group[1]} - {*(group[2] or "")})


def _cased(item: int | Chars, is_wide: bool, flags: str) -> Chars:
    members = chars([(item, item)]) if isinstance(item, int) else item
    if "i" not in flags:
        return members
    members |= chars((low ^ 32, high ^ 32) for low, high in (members & _LETTERS).ranges)
    if is_wide and (members - ASCII).ranges:
        return members | ~ASCII
    return members | one_of("\u017f\u212a") if is_wide else members  # these fold to s and k


@cache
def _members(name: str, end: int) -> Chars:
    """Those of `\\d`, of `\\w` or of a Unicode category, below a code point."""
    if name in "dw":
        return DIGIT if name == "d" else _WORD
    return chars(span for category, span in _categories(end) if category.startswith(name))


@cache
def _categories(end: int) -> list[tuple[str, tuple[int, int]]]:
    runs = groupby(range(end), lambda code: unicodedata.category(chr(code)))
    return [(category, (first := next(run), max(run, default=first))) for category, run in runs]
