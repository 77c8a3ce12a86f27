"""What several patterns and a range of lengths allow together."""

import math
from dataclasses import dataclass, field

from paceline.grammar.regular.automata import all_of, is_empty, plain
from paceline.grammar.regular.expressions import (
    ANY,
    ANY_TEXT,
    EMPTY,
    NOTHING,
    Ahead,
    Anchor,
    Chars,
    Choice,
    Expression,
    Repeat,
    Sequence,
    choice,
    is_plain,
    lengths,
    nodes,
    repeat,
    sequence,
    text,
)

_LONG_REPEATS = 3  # how often a part that can take all the room may come, such as a host's label


@dataclass
class Strings:
    """Those that all of `kept` match and none of `dropped`. Each is plain, and matches whole."""

    least: int = 0
    most: int | None = None
    names: tuple[str, ...] = ()  # that are left out
    kept: list[Expression] = field(default_factory=list)
    dropped: list[Expression] = field(default_factory=list)

    def require(self, pattern: Expression, is_whole: bool = False, is_wide: bool = False) -> None:
        """The pattern must match somewhere, or with `is_whole`, from the start to the end."""
        node = _padded(pattern, True, EMPTY if is_whole else ANY_TEXT)
        parts = list(node.parts if isinstance(node, Sequence) else (node,))
        # Pydantic's pattern for a Decimal leaves the `$` out of one of its branches.
        has_ahead = any(isinstance(inner, Ahead) for inner in nodes(node))
        is_whole |= has_ahead and not is_wide and _padded(node, False, EMPTY) != node
        while parts and isinstance(ahead := parts[0], Ahead):
            body = _plain(_padded(_padded(ahead.body, True, EMPTY), False, ANY_TEXT))
            if ahead.is_positive:
                self._keep(body, is_wide)
            else:
                self.dropped.append(body)
            del parts[0]
        rest = _padded(sequence(*parts), False, EMPTY if is_whole else ANY_TEXT)
        self._keep(_plain(rest), is_wide=True)

    def forbid(self, pattern: Expression) -> None:
        self.dropped.append(_plain(_padded(_padded(pattern, True, ANY_TEXT), False, ANY_TEXT)))

    @property
    def is_free(self) -> bool:
        """Whether nothing counts but the length."""
        return not (self.kept or self.dropped or self.names)

    def counted(self) -> Expression:
        return repeat(ANY, self.least, self.most)

    def is_empty(self) -> bool:
        """False if that cannot be told."""
        if NOTHING in (*self.kept, self.counted()):
            return True
        if not (self.kept or self.dropped) and all(len(name) < self._most for name in self.names):
            return False
        if len(self.kept) > 1 or self.dropped or self.names:
            return is_empty(all_of([*self.kept, self.counted()], self._all_dropped()))
        return any(
            _fitted(node, self.least, self._most) == NOTHING
            and is_empty(all_of([node, self.counted()], []))
            for node in self.kept
        )

    def joined(self) -> Expression:
        """One expression for all that counts, apart from the lengths."""
        kept = self.kept or [ANY_TEXT]
        if not (
            dropped := self._all_dropped()
        ):  # one that lies within the others is simpler than their product
            for node in kept:
                if all(is_empty(all_of([node], [other])) for other in kept if other is not node):
                    return node
        return plain(all_of(kept, dropped))

    def narrowed(self) -> Expression:
        """One expression, which may leave out strings of some lengths."""
        fitted = _fitted(joined := self.joined(), self.least, self._most)
        return plain(all_of([joined, self.counted()], [])) if fitted == NOTHING else fitted

    def _all_dropped(self) -> list[Expression]:
        return self.dropped + [choice(*map(text, self.names))] * bool(self.names)

    @property
    def _most(self) -> float:
        return math.inf if self.most is None else self.most

    def _keep(self, node: Expression, is_wide: bool) -> None:
        """A counted class becomes lengths, since an automaton needs a state for each count."""
        first, *rest = node.parts if isinstance(node, Sequence) and node.parts else (node,)
        is_short = not rest or (not is_wide and lengths(sequence(*rest)) == (0, 1))
        if isinstance(first, Repeat) and isinstance(first.body, Chars) and is_short:
            self.least = max(self.least, first.least)
            self.most = first.most if (first.most or math.inf) < self._most else self.most
            node = repeat(first.body)
        if node != ANY_TEXT:
            self.kept.append(node)


def _plain(node: Expression) -> Expression:
    return node if is_plain(node) else plain(node)


def _padded(node: Expression, at_start: bool, padding: Expression) -> Expression:
    """Without its anchors at that end, and with the padding in each branch that has none."""
    if node == Anchor(at_start):
        return EMPTY
    if Anchor(at_start) in nodes(node):
        if isinstance(node, Choice):
            return choice(*(_padded(option, at_start, padding) for option in node.options))
        if isinstance(node, Sequence):
            parts, index = list(node.parts), 0 if at_start else -1
            parts[index] = _padded(parts[index], at_start, padding)
            return sequence(*parts)
    return sequence(padding, node) if at_start else sequence(node, padding)


def _fitted(node: Expression, least: float, most: float) -> Expression:
    """Some of its matches whose lengths are in the range. Parts that vary share the room."""
    shortest, longest = lengths(node)
    if least <= shortest and longest <= most:
        return node
    if max(least, shortest) > min(most, longest):
        return NOTHING
    match node:
        case Choice(options):
            return choice(*(_fitted(option, least, most) for option in options))
        case Sequence(parts):
            lows, highs = map(list, zip(*map(lengths, parts), strict=True))
            order = sorted(range(len(parts)), key=lambda index: highs[index] - lows[index])
            for index in sorted(order, key=lambda index: (lows[index] == 0, -highs[index])):
                lows[index] += min(max(least - sum(lows), 0), highs[index] - lows[index])
            room = most - sum(lows)
            for count, index in enumerate(order if most < math.inf else ()):
                share = min(highs[index] - lows[index], room // (len(parts) - count))
                highs[index], room = lows[index] + share, room - share
            return sequence(*map(_fitted, parts, lows, highs))
        case Repeat(body, fewest, limit):
            low, high = lengths(body)
            low = max(low, math.ceil(least / limit) if limit else min(least, 1))
            fewest = max(fewest, math.ceil(least / low) if low else 0)
            if most < math.inf:
                width = max(low, 1, min(high, most // _LONG_REPEATS))
                limit = int(min(limit or most, max(fewest, 1, most // width)))
                high = most // max(limit, 1)
            return repeat(_fitted(body, low, high), fewest, limit)
    return NOTHING
