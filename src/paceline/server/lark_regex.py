"""The grammar of a custom tool, as one regex in the syntax of Rust's `regex`.

A model writes the tool's input as a string argument, quoted or bare as its call format has it. A
schema's `pattern` holds a string in every format, and a context-free grammar would not.
"""

import re
from collections.abc import Iterable
from typing import NamedTuple

MAX_CHARS = 2**16  # of a grammar, and of its regex
MAX_NESTING = 16
_MIN_NESTING = 2
_MAX_WORK_CHARS = 2**22  # of all the regexes that are built on the way

_TOKEN = re.compile(
    r"""(?P<head>^[ \t]*[?!]{0,2}(?P<defined>[A-Za-z_]\w*)(?:\.-?\d+)?[ \t]*:)
    |(?P<skip>\n|[ \t\r]+|(?://|\#)[^\n]*|->[ \t]*[a-z_]\w*)
    |(?P<import>%import[ \t]+common(?:\.\w+(?:[ \t]*->[ \t]*\w+)?|[ \t]*\([\w, \t]*\)))
    |(?P<ignore>%ignore\b)
    |(?P<range>"(?:\\\w+|\\?.)"[ \t]*\.\.[ \t]*"(?:\\\w+|\\?.)")
    |(?P<string>"(?:\\.|[^"\\\n])*"i?)
    |(?P<regex>/(?:\\.|[^/\\\n])+/[a-z]*)
    |(?P<name>[A-Za-z_]\w*)
    |(?P<repeat>[?*+]|~[ \t]*\d{1,9}(?:[ \t]*\.\.[ \t]*\d{1,9})?|\{\d{1,9}(?:,[ \t]*\d{0,9})?\})
    |(?P<mark>[][()|])""",
    re.VERBOSE | re.MULTILINE | re.ASCII,
)
_REGEX_PART = re.compile(
    r"\\.|\[\^?\]?(?:\[:\^?\w+:\]|\\.|[^\]\\])*+\]?|\(\?P?<\w+>|\(\?[a-zA-Z-]+[:)]|.", re.DOTALL
)
_STRING_ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U000[0-9a-fA-F]{5}|.)")
_ESCAPED = {"n": "\n", "r": "\r", "t": "\t", "f": "\f", '"': '"', "\\": "\\"}

_DECIMAL = r"(?:[0-9]+\.[0-9]*|\.[0-9]+)"
_EXPONENT = r"(?:[eE][+-]?[0-9]+)"
_FLOAT = rf"(?:[0-9]+{_EXPONENT}|{_DECIMAL}{_EXPONENT}?)"
_COMMON = {  # the terminals that `%import common` offers
    "DIGIT": "[0-9]",
    "HEXDIGIT": "[0-9a-fA-F]",
    "INT": "[0-9]+",
    "SIGNED_INT": "[+-]?[0-9]+",
    "DECIMAL": _DECIMAL,
    "FLOAT": _FLOAT,
    "SIGNED_FLOAT": f"[+-]?{_FLOAT}",
    "NUMBER": f"(?:{_FLOAT}|[0-9]+)",
    "SIGNED_NUMBER": f"[+-]?(?:{_FLOAT}|[0-9]+)",
    "ESCAPED_STRING": r'"(?:[^"\\\n]|\\.)*"',
    "LCASE_LETTER": "[a-z]",
    "UCASE_LETTER": "[A-Z]",
    "LETTER": "[A-Za-z]",
    "WORD": "[A-Za-z]+",
    "CNAME": "[_A-Za-z][_A-Za-z0-9]*",
    "WS_INLINE": r"[ \t]+",
    "WS": r"[ \t\f\r\n]+",
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(?:\r?\n)+",
    "SH_COMMENT": r"#[^\n]*",
    "CPP_COMMENT": r"//[^\n]*",
    "C_COMMENT": r"/\*(?:[^*]|\*+[^*/])*\*+/",
    "SQL_COMMENT": r"--[^\n]*",
}


class GrammarRefused(Exception):
    """The message says what is wrong with the grammar, to follow "The grammar"."""


class _TooLarge(GrammarRefused):
    def __init__(self) -> None:
        super().__init__(f"is over {MAX_CHARS:,} characters, as it is or as one regex")


class Pattern(NamedTuple):
    regex: str  # anchored at both ends
    nesting: int | None = None  # how deep rules may nest, if the grammar itself has no bound


def from_regex(source: str) -> Pattern:
    if len(source) > MAX_CHARS:
        raise _TooLarge
    return Pattern(f"^{_embedded(source, '')}$")


def from_lark(source: str) -> Pattern:
    """Exact, unless rules nest. Then the pattern has the part of the language that nests least."""
    if len(source) > MAX_CHARS:
        raise _TooLarge
    try:
        expander = _Expander(_Parser(source))
        deepest = None
        for nesting in range(MAX_NESTING + 1):
            try:
                regex = expander.start(nesting)
            except _TooLarge:
                if deepest is None or nesting <= _MIN_NESTING:
                    raise
                break
            if regex is not None:
                deepest = Pattern(f"^(?:{regex})$", nesting if expander.nests else None)
            if not expander.nests:
                break
    except RecursionError:
        raise GrammarRefused("is too deeply nested") from None
    if deepest is None:
        raise GrammarRefused("matches no text, since its rules never end")
    return deepest


class _Name(NamedTuple):
    name: str


class _Group(NamedTuple):
    options: "_Options"
    repeat: str = ""  # a regex's quantifier


_Item = str | _Name | _Group  # a str is a regex that can stand beside others
_Options = list[list[_Item]]


class _Parser:
    def __init__(self, source: str) -> None:
        self.rules: dict[str, _Options] = {}
        self.ignored: _Options = []
        self._tokens = _tokens(source)[::-1]
        while self._tokens:
            token = self._tokens.pop()
            if token["head"]:
                self._define(token["defined"], self._options())
            elif token["ignore"]:
                self.ignored += self._options()
            elif token["import"]:
                self._import(token[0])
            else:
                raise _unreadable(source, token.start())

    def _define(self, name: str, options: _Options) -> None:
        if self.rules.setdefault(name, options) is not options:
            raise GrammarRefused(f"defines `{name}` twice")

    def _import(self, statement: str) -> None:
        names = re.findall(r"\w+", statement)[2:]
        pairs = [(names[0], names[1])] if "->" in statement else zip(names, names, strict=True)
        for name, alias in pairs:
            if name not in _COMMON:
                raise GrammarRefused(f"imports `{name}`, which is not a common terminal")
            self.rules.setdefault(alias, [[_COMMON[name]]])

    def _options(self) -> _Options:
        options: _Options = [[]]
        while self._tokens:
            token = self._tokens[-1]
            kind, text, items = token.lastgroup, token[0], options[-1]
            if kind in ("head", "import", "ignore") or text in (")", "]"):
                break
            self._tokens.pop()
            if text == "|":
                options.append([])
            elif kind == "mark":
                items.append(_Group(self._options(), "?" if text == "[" else ""))
                if not self._tokens or text + self._tokens.pop()[0] not in ("()", "[]"):
                    raise _unreadable(token.string, token.start())
            elif kind != "repeat":
                items.append(_Name(text) if kind == "name" else _terminal(kind, text))
            elif items:
                bounds = text.replace("..", ",").translate(dict.fromkeys(map(ord, "~{} \t")))
                items[-1] = _Group([[items[-1]]], text if text in "?*+" else f"{{{bounds}}}")
            else:
                raise _unreadable(token.string, token.start())
        return options


def _tokens(source: str) -> list[re.Match[str]]:
    tokens, position = [], 0
    while position < len(source):
        if (token := _TOKEN.match(source, position)) is None:
            raise _unreadable(source, position)
        if not token["skip"]:
            tokens.append(token)
        position = token.end()
    return tokens


def _unreadable(source: str, position: int) -> GrammarRefused:
    line, text = source.count("\n", 0, position) + 1, source[position:].partition("\n")[0]
    return GrammarRefused(f"is malformed, or uses what paceline lacks, at line {line}: {text[:40]}")


def _terminal(kind: str | None, text: str) -> str:
    if kind == "regex":
        body, _, flags = text[1:].rpartition("/")
        return _embedded(body, flags)
    if kind == "range":
        ends = [_unquoted(end) for end in re.findall(r'"((?:\\.|[^"\\])+)"', text)]
        if list(map(len, ends)) != [1, 1]:
            raise GrammarRefused(f"has the range {text}, whose ends are not single characters")
        return f"[{_escaped(ends[0])}-{_escaped(ends[1])}]"
    body, _, flag = text[1:].rpartition('"')
    regex = _escaped(_unquoted(body))
    return f"(?i:{regex})" if flag else regex


def _unquoted(body: str) -> str:
    def character(escape: re.Match[str]) -> str:
        code = escape[1]
        return chr(int(code[1:], 16)) if len(code) > 1 else _ESCAPED.get(code, escape[0])

    text = _STRING_ESCAPE.sub(character, body)
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")  # joins pairs


def _escaped(text: str) -> str:
    text = re.sub(r"[\\.+*?()|\[\]{}^$-]", r"\\\g<0>", text)
    return re.sub(r"[\x00-\x1f]", lambda control: f"\\x{ord(control[0]):02x}", text)


def _embedded(regex: str, flags: str) -> str:
    """As a group that can stand more than once in a larger regex: no names, no outer anchors."""
    options: list[list[str]] = [[]]
    depth = 0
    for part in _REGEX_PART.findall(regex):
        depth += (part[0] == "(" and part[-1] != ")") - (part == ")")
        if depth < 0:
            break
        if part.startswith("(?") and part[-1] != ">" and "x" in part:
            flags += "x"
        if part == "|" and depth == 0:
            options.append([])
        else:
            options[-1].append(
                "(?:" if part[0] == "(" and part[-1] == ">" else "/" if part == r"\/" else part
            )
    if depth:
        raise GrammarRefused("has a regex with a parenthesis that has no partner")
    if unknown := set(flags) - set("ismu"):
        raise GrammarRefused(f"has a regex with the flag `{min(unknown)}`, which paceline lacks")
    for parts in options:
        first = 1 if parts and parts[0].startswith("(?") and parts[0][-1] == ")" else 0
        if parts[first : first + 1] in (["^"], [r"\A"]):
            del parts[first]
        if parts[-1:] in (["$"], [r"\z"], [r"\Z"]):
            del parts[-1]
    kept = "".join(flag for flag in "is" if flag in flags)
    return f"(?{kept}:{'|'.join(map(''.join, options))})"


class _Expander:
    """Writes rules out in place. A regex of None matches nothing."""

    def __init__(self, grammar: _Parser) -> None:
        self._rules = {name: _as_loops(name, options) for name, options in grammar.rules.items()}
        self._cycles: set[tuple[str, str]] = set()  # a use that leads back into an open rule
        self._is_open: dict[str, bool] = {}
        self._find_cycles("start")
        for name in _names_in(grammar.ignored):
            self._find_cycles(name)
        self.nests = bool(self._cycles)
        self._regexes: dict[tuple[str, int], str | None] = {}
        self._work_chars = 0
        self._gap = ""  # what may follow each terminal of a rule
        if grammar.ignored:
            self._gap = self._item(_Group(grammar.ignored, "*"), "IGNORED", 0) or ""

    def start(self, nesting: int) -> str | None:
        regex = self._rule("start", nesting)
        return None if regex is None else self._gap + regex

    def _find_cycles(self, name: str) -> None:
        if name not in self._rules:
            raise GrammarRefused(f"does not define `{name}`")
        self._is_open[name] = True
        for used in _names_in(self._rules[name]):
            if used not in self._is_open:
                self._find_cycles(used)
            elif self._is_open[used]:
                self._cycles.add((name, used))
        self._is_open[name] = False

    def _rule(self, name: str, nesting: int) -> str | None:
        if nesting < 0:
            return None
        if (name, nesting) not in self._regexes:
            self._regexes[name, nesting] = self._item(_Group(self._rules[name]), name, nesting)
        return self._regexes[name, nesting]

    def _item(self, item: _Item, rule: str, nesting: int) -> str | None:
        gap = "" if _is_terminal(rule) else self._gap
        if isinstance(item, str):
            return item + gap
        if isinstance(item, _Name):
            regex = self._rule(item.name, nesting - ((rule, item.name) in self._cycles))
            return regex + gap if regex is not None and _is_terminal(item.name) else regex
        ways = []
        for items in item.options:
            parts = [self._counted(self._item(inner, rule, nesting)) for inner in items]
            if None not in parts:
                ways.append("".join(filter(None, parts)))
        if not ways:
            return "" if re.match(r"[?*]|\{0+[,}]", item.repeat) else None
        is_bare = len(ways) == 1 and not item.repeat
        regex = ways[0] if is_bare else f"(?:{'|'.join(ways)}){item.repeat}"
        if len(regex) > MAX_CHARS:
            raise _TooLarge
        return regex

    def _counted(self, regex: str | None) -> str | None:
        self._work_chars += 16 + len(regex or "")
        if self._work_chars > _MAX_WORK_CHARS:
            raise _TooLarge
        return regex


def _is_terminal(name: str) -> bool:
    return name.lstrip("_")[:1].isupper()


def _names_in(options: _Options) -> Iterable[str]:
    for items in options:
        for item in items:
            if isinstance(item, _Name):
                yield item.name
            elif isinstance(item, _Group):
                yield from _names_in(item.options)


def _as_loops(name: str, options: _Options) -> _Options:
    """`a: x a | a y | z` is `x* z y*`, which needs no nesting."""
    own = _Name(name)
    befores: _Options = []
    afters: _Options = []
    bases: _Options = []
    for items in (way for option in options for way in _with_tail_opened(option, own)):
        if items[:1] == [own]:
            afters.append(items[1:])
        elif items[-1:] == [own]:
            befores.append(items[:-1])
        else:
            bases.append(items)
    return [[_Group(befores, "*"), _Group(bases), _Group(afters, "*")]]


def _with_tail_opened(items: list[_Item], own: _Name) -> _Options:
    """`x (y a)?` is `x y a | x`, where the rule's use of itself comes last."""
    match items:
        case [*head, _Group(options, "" | "?" as repeat)] if own.name in _names_in(options):
            if len(items) * len(options) > MAX_CHARS:
                raise _TooLarge
            tails = [tail for option in options for tail in _with_tail_opened(option, own)]
            return [[*head, *tail] for tail in tails] + ([head] if repeat else [])
    return [items]
