"""Regexes, GBNF and structural tags, written in llguidance's dialect of Lark.

Its lexer takes the longest match and never goes back. So whatever could swallow the text that
follows it is joined with that text into one lexeme.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby, pairwise
from typing import Any, NamedTuple

from paceline.grammar import tags
from paceline.grammar.backends import bare_text
from paceline.grammar.backends.base import MAX_WHITESPACE
from paceline.grammar.backends.json_grammar import Members, Notation
from paceline.grammar.errors import GrammarError, Unsupported
from paceline.messages import GrammarSpec

_ANY_TEXT = "/(?s:.*)/"
_OPEN_REPEAT = re.compile(r"[*+]|,\s*\}")
_CLASS_ITEM = re.compile(r"(\\u\w{4}|\\.|.)(?:-(\\u\w{4}|\\.|.))?")  # a character, or a range


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def regex_terminal(pattern: str) -> str:
    from llguidance import regex_to_lark

    return f"/{regex_to_lark(pattern, 'dw')}/" if pattern else '""'


def gbnf_to_lark(source: str) -> str:
    return "\n".join(map(str, _gbnf_rules(source, "rule").values()))


def _gbnf_rules(source: str, stem: str) -> dict[str, Any]:
    """llguidance's converter, with a regular grammar as one lexeme and any rule name allowed."""
    from llguidance import gbnf_to_lark as converter

    try:
        parsed = _gbnf_parser(converter).parse(source)
        if "root" not in parsed:
            raise GrammarError("A GBNF grammar starts at the rule named root. Add one.")
        names = {name: f"{stem}{number}" for number, name in enumerate(parsed)}
        pending = [rule.alternatives for rule in parsed.values()]
        repeats = []
        while pending:
            pending += (node := pending.pop()).children()
            if isinstance(node, converter.RuleRefNode):
                if node.name not in names:
                    raise GrammarError(f"The grammar uses the rule {node.name!r}. Define it.")
                node.name = names[node.name]
            elif isinstance(node, converter.RegexNode) and node.rx == ".":
                node.rx = "(?s:.)"
            elif isinstance(node, converter.RepetitionNode):
                repeats.append(node)
        bodies = {names[name]: rule.alternatives for name, rule in parsed.items()}
        bodies["root"] = converter.RuleRefNode(names["root"])
        rules = {name: converter.RuleNode(name, body, "") for name, body in bodies.items()}
        converter.resolve(rules)
    except (converter.GbnfToLarkError, IndexError, OverflowError, ValueError) as error:
        raise GrammarError(f"The GBNF grammar is malformed: {error}") from None
    except RecursionError:
        raise GrammarError("The GBNF grammar is too deeply nested. Simplify it.") from None
    for node in repeats:  # Lark has neither x{0} nor x+?, so that one gets its parentheses back
        if node.min_times == node.max_times == 0:
            node.node, node.max_times = converter.LiteralNode(""), 1
        elif isinstance(node.node, converter.RepetitionNode):
            node.node = converter.SequenceNode([node.node])
    return rules


def _gbnf_parser(converter: Any) -> Any:
    class Parser(converter.GrammarParser):  # type: ignore[misc]
        def _parse_char(self, start: Any) -> tuple[str, Any]:
            """The library writes escapes that its own Lark then refuses."""
            text, end = super()._parse_char(start)
            written = start.text[start.pos : end.pos]
            if re.fullmatch(r"\\[xuU]\w+|\\[\[\]]|[\x00-\x1f\x7f]", written):
                code = int(written[2:], 16) if len(written) > 2 else ord(written[-1])
                text = chr(code) if code > 0xFFFF else f"\\u{code:04x}"
            return text, end

        def _parse_char_class(self, start: Any) -> tuple[Any, Any]:
            """Unescaped, --, && and ~~ would be operations on sets."""
            node, end = super()._parse_char_class(start)
            opener = "[^" if node.rx.startswith("[^") else "["
            node.rx = f"{opener}{_CLASS_ITEM.sub(_class_item, node.rx[len(opener) : -1])}]"
            return node, end

        def _parse_sequence(self, start: Any, is_nested: bool) -> tuple[Any, Any]:
            """Literals are joined: the library panics on one text that is cut in two ways."""
            sequence, end = super()._parse_sequence(start, is_nested)
            parts, sequence.nodes = [node.simplify() for node in sequence.nodes], []
            for kind, run in groupby(parts, type):
                nodes = list(run)
                if kind is converter.LiteralNode:
                    nodes = [kind("".join(node.value for node in nodes))]
                sequence.nodes += nodes
            return sequence, end

        def _parse_alternatives(self, start: Any, is_nested: bool) -> tuple[Any, Any]:
            """Without twins, so that a choice of one text is joined too."""
            choice, end = super()._parse_alternatives(start, is_nested)
            choice.alternatives = list({repr(way): way for way in choice.alternatives}.values())
            return choice, end

    return Parser()


def _class_item(item: re.Match[str]) -> str:
    return "-".join(f"\\{end}" if end in "-&~" else end for end in item.groups() if end)


class _Way(NamedTuple):
    """One way that the rest of the output may go: fixed text, then a Lark expression."""

    text: str
    rest: str


_END = _Way("", "")


def _parts(node: tags.Node) -> Iterator[tags.Node]:
    """A sequence or a tag as a flat list, without empty literals."""
    if isinstance(node, tags.Tag):
        ends = tags.Either([*map(tags.Literal, node.ends)])
        node = tags.Sequence([tags.Literal(node.begin), node.content, ends])
    if isinstance(node, tags.Sequence):
        for part in node.parts:
            yield from _parts(part)
    elif node != tags.Literal(""):
        yield node


def _begins_with_pattern(node: tags.Node) -> bool:
    """If it does not, its first fixed text stays apart, where it can end the free text before."""
    match next(_parts(node), None):
        case tags.Embedded(form):
            return form != "json"
        case tags.BareText():
            return True
        case tags.Either(options):
            return any(map(_begins_with_pattern, options))
        case tags.Repeat(body):
            return _begins_with_pattern(body)
    return False


class LarkWriter:
    """Writes a node given the ways that may follow it, since they are what ends free text."""

    def __init__(self, grammar: GrammarSpec, json_rules: Notation) -> None:
        self._grammar, self._json_rules = grammar, json_rules
        self._lines: list[str] = []
        self._names: dict[tuple[str, str], str] = {}
        self._rules: dict[tuple[_Way, ...], str] = {(_END,): ""}
        self._embedded: dict[str, str] = {}
        # By a node's id. Holding the node keeps that id from being used again.
        self._terminals: dict[int, tuple[tags.Node, str | None]] = {}
        self._num_loops = 0
        self.has_open_lexeme = False  # one that could swallow what follows it again and again
        self.nested: dict[str, str] = {}  # whole grammars, by the names that rules call them

    def write(self, node: tags.Node) -> str:
        start = self._terminal(node) or self._choice(self._ways(node, [_END]))
        return "\n".join([f"start: {start}", *self._lines])

    def _ways(self, node: tags.Node, after: list[_Way]) -> list[_Way]:
        if _begins_with_pattern(node) and (terminal := self._terminal(node)):
            return self._joined(terminal, after)
        match node:
            case tags.Literal(text):
                return [_Way(text, self._rule(after))] if text else after
            case tags.Sequence() | tags.Tag():
                return self._sequence(list(_parts(node)), after)
            case tags.Either(options):
                ways = [way for option in options for way in self._ways(option, after)]
                return list(dict.fromkeys(ways))
            case tags.Repeat(body):
                loop = self._new_loop()
                ways = [*self._ways(body, [_Way("", loop)]), *after]
                self._lines.append(f"{loop}: {self._choice(ways)}")
                return ways
            case tags.FreeText():
                return self._free_text(node, after)
            case tags.Whitespace():
                spaces = self._define("SPACES", rf"/[ \t\r\n]{{1,{MAX_WHITESPACE}}}/")
                return [_Way("", f"{spaces}? {self._rule(after)}")]
            case tags.Unordered():
                return self._unordered(node, after)
        assert isinstance(node, tags.Embedded)  # bare text is a pattern
        return [_Way("", f"{self._embed(node)} {self._rule(after)}")]

    def _unordered(self, node: tags.Unordered, after: list[_Way]) -> list[_Way]:
        """Parts past those that a rule can track may be left out, or repeated."""

        def rule(part: tags.Node) -> str:
            return self._rule(self._ways(part, [_END])) or '""'

        required = set(node.required)
        order = sorted(range(len(node.parts)), key=lambda index: index not in required)
        names, limit = [rule(node.parts[index]) for index in order], self._json_rules.max_tracked
        free = names[limit:]
        if node.others is not None:  # as one lexeme, or a part that begins alike would hide it
            free.append(rule(tags.Sequence([tags.Embedded("regex", ""), node.others])))
        other = self._define("part", " | ".join(free)) if free else None
        separator, close = rule(node.separator), self._rule(after) or '""'
        if names:
            members = Members(names[:limit], min(len(required), limit), other, separator, close)
            some = self._json_rules.in_any_order(members)
        else:
            some = f"{other} ({separator} {other})* {close}"
        return [_Way("", some), *([] if required else after)]

    def _sequence(self, parts: list[tags.Node], after: list[_Way]) -> list[_Way]:
        """A regex and all the regular parts after it are one lexeme, which may end in any way."""
        runs: list[tags.Node | list[str]] = []
        for part in parts:
            is_in_run = bool(runs) and isinstance(runs[-1], list)
            if not (is_in_run or _begins_with_pattern(part)) or not (name := self._terminal(part)):
                runs.append(part)
            elif runs and isinstance(run := runs[-1], list):
                run.append(name)
            else:
                runs.append([name])
        for item in reversed(runs):
            if isinstance(item, list):
                after = self._joined(self._define("REGEX", " ".join(item)), after)
            else:
                after = self._ways(item, after)
        return after

    def _joined(self, terminal: str, after: list[_Way]) -> list[_Way]:
        names = [self._define("REGEX", f"{terminal} {literal(way.text)}") for way in after]
        return [_Way("", f"{name} {way.rest}") for name, way in zip(names, after, strict=True)]

    def _free_text(self, node: tags.FreeText, after: list[_Way]) -> list[_Way]:
        text = _ANY_TEXT
        if node.excludes:
            excluded = " | ".join(map(literal, node.excludes))
            text = f"{_ANY_TEXT} & ~({_ANY_TEXT} ({excluded}) {_ANY_TEXT})"
        text, loop = self._define("TEXT", text), self._new_loop()
        exits = list(after)
        for trigger in node.triggers:
            ways = []
            for tag in node.tags:
                if tag.begin.startswith(trigger):
                    rest = replace(tag, begin=tag.begin.removeprefix(trigger))
                    ways += self._sequence(
                        list(_parts(rest)), [_Way("", loop)] if node.repeats else after
                    )
            exits.append(_Way(trigger, self._rule(ways)))
        options = []
        for way in exits:
            if way.text:  # a lazy lexeme ends at its first match
                lexeme = self._define("until", f"{text} {literal(way.text)}", "[lazy]")
                options.append(f"{lexeme} {way.rest}")
            elif way == _END:
                options.append(text)
            else:
                raise Unsupported(
                    "In the structural tag, nothing marks where some free text ends. Put it last, "
                    "or before fixed text such as a const_string or a tag's end."
                )
        self._lines.append(f"{loop}: {' | '.join(options)}")
        return [_Way("", loop)]

    def _terminal(self, node: tags.Node) -> str | None:
        """The name of one lexeme for the whole node, if it is regular."""
        if id(node) not in self._terminals:
            body = self._regular(node)
            self._terminals[id(node)] = node, body and self._define("REGEX", body)
        return self._terminals[id(node)][1]

    def _regular(self, node: tags.Node) -> str | None:
        match node:
            case tags.Literal(text):
                return literal(text)
            case tags.Embedded("regex" | "gbnf" | "lark" as form, source):
                self.has_open_lexeme |= bool(_OPEN_REPEAT.search(source))
                if form == "gbnf":
                    return self._regular_gbnf(source)
                return regex_terminal(source) if form == "regex" else None
            case tags.BareText():
                self.has_open_lexeme = True
                return bare_text.as_lark(node)
            case tags.Repeat(body) if name := self._terminal(body):
                self.has_open_lexeme = True
                return f"{name}*"
            case tags.Sequence() | tags.Tag() | tags.Either():
                is_choice, names = isinstance(node, tags.Either), []
                for part in node.options if isinstance(node, tags.Either) else _parts(node):
                    if (name := self._terminal(part)) is None:
                        return None
                    names.append(name)
                return (" | " if is_choice else " ").join(names) or '""'
        return None

    def _regular_gbnf(self, source: str) -> str | None:
        rules = _gbnf_rules(source, f"gbnf{len(self._terminals)}_")
        if not (root := rules["start"].alternatives).is_terminal():
            return None
        self._lines += [str(rule) for rule in rules.values() if rule.rule_is_terminal]
        return str(root)

    def _embed(self, node: tags.Embedded) -> str:
        if (key := repr(node)) not in self._embedded:  # many parameters have the same schema
            if node.form == "json":
                body = self._json_rules.add(self._grammar, node)
            else:
                name = f"nested{len(self.nested)}"
                is_gbnf = node.form == "gbnf"
                self.nested[name] = gbnf_to_lark(node.source) if is_gbnf else node.source
                body = f"@{name}"
            self._embedded[key] = self._define("part", body)
        return self._embedded[key]

    def _rule(self, ways: list[_Way]) -> str:
        """Remembered, since each of a thousand tools may be followed by the same thousand."""
        if (name := self._rules.get(key := tuple(ways))) is None:
            self._rules[key] = name = self._define("part", self._choice(ways))
        return name

    def _choice(self, ways: list[_Way]) -> str:
        """Text that starts with another way's text is cut there, or it would hide that way."""
        texts = {way.text for way in ways if way.text}
        lengths = set(map(len, texts))
        options = []
        for text, rest in ways:
            cuts = sorted({0, *(n for n in lengths if n <= len(text) and text[:n] in texts)})
            pieces = [literal(text[a:b]) for a, b in pairwise(cuts)]
            options.append(" ".join([*pieces, rest]).strip() or '""')
        return " | ".join(options)

    def _define(self, stem: str, body: str, attributes: str = "") -> str:
        """The name of a rule with this body, or with a stem in capitals, of a terminal."""
        if (stem, body) not in self._names:
            self._names[stem, body] = name = f"{stem}{len(self._names)}"
            self._lines.append(f"{name}{attributes}: {body}")
        return self._names[stem, body]

    def _new_loop(self) -> str:
        self._num_loops += 1
        return f"loop{self._num_loops}"
