"""Runs expressions with look-ahead, and makes one plain expression of several through a DFA."""

from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple, TypeAlias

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
    chars,
    choice,
    nodes,
    repeat,
    sequence,
)
from paceline.grammar.regular.patterns import Unreadable

_MAX_STATES = 3000
_MAX_SIZE = 30_000  # classes in an expression, once it is written out
_TOO_LARGE = "is too complex to combine with its look-ahead, or with the keywords beside it"

# What is left to match, as a linked list: the next node, and the rest.
_Rest: TypeAlias = "tuple[Expression, _Rest] | None"


class _Thread(NamedTuple):
    rest: _Rest
    aheads: frozenset[tuple[bool, "State"]] = frozenset()  # open ones, and whether each must match


State: TypeAlias = frozenset[_Thread]  # it matches if any of its threads does

_MATCHED = _Thread((ANY_TEXT, None))  # whatever follows


def start_of(node: Expression) -> State:
    return frozenset({_Thread((node, None))})


def after(state: State, code: int, is_first: bool = False) -> State:
    """The state after one more character. An empty one matches nothing."""
    threads = set()
    for members, thread in _moves(state, is_first, at_end=False):
        if members is not None and code in members:
            aheads = {(must, after(inner, code, is_first)) for must, inner in thread.aheads}
            decided = {(must, inner) for must, inner in aheads if not inner or _MATCHED in inner}
            if all(must == bool(inner) for must, inner in decided):
                threads.add(_Thread(thread.rest, frozenset(aheads - decided)))
    return frozenset(threads)


def can_end(state: State, is_first: bool = False) -> bool:
    return any(
        members is None and all(must == can_end(inner, is_first) for must, inner in thread.aheads)
        for members, thread in _moves(state, is_first, at_end=True)
    )


def next_chars(state: State) -> Chars:
    """For the state of a plain expression, the characters that may come next."""
    moves = _moves(state, False, at_end=False)
    return chars(pair for members, _ in moves if members is not None for pair in members.ranges)


def finds(pattern: Expression, text: str) -> bool:
    """Whether the pattern matches somewhere in the text. It never backtracks."""
    state = start_of(sequence(ANY_TEXT, pattern, ANY_TEXT))
    for index, character in enumerate(text):
        state = after(state, ord(character), index == 0)
    return can_end(state, not text)


@lru_cache(4096)
def _moves(state: State, is_first: bool, at_end: bool) -> list[tuple[Chars | None, _Thread]]:
    """Each class that a thread can read next, with the thread after it. None if it is finished."""
    moves: list[tuple[Chars | None, _Thread]] = []
    seen, pending = set(), list(state)
    while pending:
        if (thread := pending.pop()) in seen:
            continue
        seen.add(thread)
        if thread.rest is None:
            moves.append((None, thread))
            continue
        (node, rest), aheads = thread.rest, thread.aheads
        match node:
            case Chars():
                moves.append((node, _Thread(rest, aheads)))
            case Sequence(parts):
                for part in reversed(parts):
                    rest = part, rest
                pending.append(_Thread(rest, aheads))
            case Choice(options):
                pending += (_Thread((option, rest), aheads) for option in options)
            case Repeat(body, least, most):
                again = repeat(body, max(least - 1, 0), most and most - 1)
                pending.append(_Thread((body, (again, rest)), aheads))
                if not least:
                    pending.append(_Thread(rest, aheads))
            case Anchor(is_start) if is_first if is_start else at_end:
                pending.append(_Thread(rest, aheads))
            case Ahead(body, is_positive):
                inner = frozenset({_Thread((body, _MATCHED.rest))})
                pending.append(_Thread(rest, aheads | {(is_positive, inner)}))
    return moves


def all_of(kept: list[Expression], dropped: list[Expression]) -> Expression:
    """Matches a whole text that each of `kept` matches, and none of `dropped`."""
    end = Anchor(is_start=False)
    conditions = [Ahead(sequence(node, end), True) for node in kept[1:]]
    conditions += [Ahead(sequence(node, end), False) for node in dropped]
    return sequence(*conditions, kept[0])


@lru_cache(256)
def is_empty(node: Expression) -> bool:
    """False only means that a match was found, or that there was too much to search."""
    try:
        return not any(is_final for is_final, _ in _explored(node, _alphabet(node)))
    except Unreadable:
        return False


@lru_cache(256)
def plain(node: Expression) -> Expression:
    """The same language, without anchors and look-ahead."""
    alphabet = _alphabet(node)
    table = list(_explored(node, alphabet))
    groups = _equivalent_states(table)
    edges: dict[int, dict[int, Expression]] = defaultdict(dict)  # -1 is the start, and -2 the end
    edges[-1][groups[0]] = EMPTY
    for group, (is_final, targets) in dict(zip(groups, table, strict=True)).items():
        for members, target in zip(alphabet, targets, strict=True):
            edges[group][groups[target]] = choice(
                edges[group].get(groups[target], NOTHING), members
            )
        if is_final:
            edges[group][-2] = EMPTY
    return _eliminated(edges)


def _alphabet(root: Expression) -> list[Chars]:
    """The sets of characters that nothing in the expression tells apart."""
    classes = [ANY, *(node for node in nodes(root) if isinstance(node, Chars))]
    changes: dict[int, int] = defaultdict(int)  # by code point: a bit for each class that flips
    for index, members in enumerate(classes):
        for low, high in members.ranges:
            changes[low] ^= 1 << index
            changes[high + 1] ^= 1 << index
    inside, ranges = 0, defaultdict(list)
    for low, end in pairwise(sorted(changes)):
        if inside := inside ^ changes[low]:
            ranges[inside].append((low, end - 1))
    return list(map(chars, ranges.values()))


def _explored(node: Expression, alphabet: list[Chars]) -> Iterator[tuple[bool, list[int]]]:
    """For each state in turn, whether it is final, and the state that each letter leads to."""
    states, numbers = [start_of(node)], dict[State, int]()  # the first is never come back to
    for number, state in enumerate(states):  # grows as it is walked
        targets = [after(state, members.ranges[0][0], number == 0) for members in alphabet]
        for target in targets:
            if numbers.setdefault(target, len(states)) == len(states):
                states.append(target)
        yield can_end(state, number == 0), [numbers[target] for target in targets]
        if len(states) > _MAX_STATES:
            raise Unreadable(_TOO_LARGE)


def _equivalent_states(table: list[tuple[bool, list[int]]]) -> list[int]:
    """A number for each state, which is the same for those that no text tells apart."""
    groups, count = [0] * len(table), 0
    while True:
        numbers: dict[tuple[int, ...], int] = {}
        keys = [(is_final, *map(groups.__getitem__, targets)) for is_final, targets in table]
        groups = [numbers.setdefault(key, len(numbers)) for key in keys]
        if len(numbers) == count:
            return groups
        count = len(numbers)


def _eliminated(edges: dict[int, dict[int, Expression]]) -> Expression:
    """Takes out one state after another, first the one that adds least to the expressions."""
    sources: dict[int, set[int]] = defaultdict(set)
    for source, targets in edges.items():
        for target in targets.keys() - {source}:
            sources[target].add(source)

    def growth(state: int) -> int:
        ins = [_size(edges[source][state]) for source in sources[state]]
        outs = [_size(node) for target, node in edges[state].items() if target != state]
        loop = _size(edges[state].get(state, EMPTY)) * (len(ins) * len(outs) - 1)
        return sum(ins) * (len(outs) - 1) + sum(outs) * (len(ins) - 1) + loop if outs else -(2**30)

    costs = {state: growth(state) for state in edges if state >= 0}
    while costs:
        del costs[state := min(costs, key=costs.__getitem__)]
        outs = edges.pop(state)
        loop = repeat(outs.pop(state, NOTHING))
        for source in sorted(sources[state]):
            way_in = edges[source].pop(state)
            for target, way_out in outs.items():
                way = _joined(edges[source].get(target, NOTHING), sequence(way_in, loop, way_out))
                if _size(way) > _MAX_SIZE:
                    raise Unreadable(_TOO_LARGE)
                edges[source][target] = way
                sources[target] |= {source} - {target}
        for target in outs:
            sources[target].discard(state)
        costs |= {other: growth(other) for other in (sources[state] | outs.keys()) & costs.keys()}
    return edges[-1].get(-2, NOTHING)


def _joined(one: Expression, other: Expression) -> Expression:
    """A choice, with what both begin or end with written once."""
    first, second = (list(getattr(node, "parts", (node,))) for node in (one, other))
    head, tail = [], list[Expression]()
    while first and second and first[0] == second[0]:
        head.append(first.pop(0))
        del second[0]
    while first and second and first[-1] == second[-1]:
        tail.insert(0, first.pop())
        del second[-1]
    return sequence(*head, choice(sequence(*first), sequence(*second)), *tail)


@lru_cache(2**14)
def _size(node: Expression) -> int:
    match node:
        case Sequence(inner) | Choice(inner):
            return sum(map(_size, inner))
        case Repeat(body):
            return _size(body)
    return 1
