"""Choices, regexes, GBNF and structural tags, each made together with a regex of its meaning.

A grammar is refused with a GrammarError, or allows only texts that it means.
"""

import json
import re

from paceline.messages import GrammarSpec, grammar_form
from tests.fuzz.matching import accepts, compiled, translations, walk

_WORDS = "a", "b", "ab", "<t>", "</t>", '"', "/", "\\", "\n", " ", "é", "-", "]", "^"
_SYNTAX = (*'()[]{}|*+?^$.\\/"-#:,\n 019', "::=", "root", "(?", r"\x", r"\u", r"\U", r"\d", "%json")
_CLASSES = "[ab]", "[^a]", "[a-c0-9]", r"[\]\[]", r"[\x41-\x43/]", r"[\\\n]", '["]'
_REPEATS = "?", "*", "+", "{2}", "{0,2}", "{1,}", "{0}"


def check(choices):
    form = choices.pick(("choice", "regex", "gbnf", "structural_tag"))
    source, meaning = _MAKERS[form](choices)
    if form != "choice" and choices.one_in(3):
        source, meaning = _damaged(choices, form, source), None
    if not isinstance(source, str):
        source = json.dumps(source, ensure_ascii=False)
    grammar = GrammarSpec(grammar_form(source) if form == "gbnf" else form, source, whitespace="")
    translations(grammar)
    new_matcher = compiled(grammar)
    assert new_matcher or meaning is None or form == "structural_tag", f"refused: {source}"
    if new_matcher is None or meaning is None:
        return "refused" if new_matcher is None else "damaged"
    if form == "choice":
        assert all(accepts(new_matcher(), choice) for choice in json.loads(source)), source
    text = walk(new_matcher(), choices.generator(), [word.encode() for word in _WORDS], longest=16)
    assert text is None or re.fullmatch(meaning, text, re.DOTALL), (source, meaning, text)
    return "compiled" if text is None else "written"


def _choice(choices):
    texts = choices.some(lambda: choices.text(_WORDS, 3), 4, least=1)
    return texts, "|".join(map(re.escape, texts))


def _expression(choices, literal, joint, depth=2):
    """Regexes and GBNF differ only in their literals, and in what stands between two parts."""
    kind = choices.below(5 if depth else 2)
    if kind == 0:
        text = choices.text(_WORDS, 2, least=1)
        return literal(text), re.escape(text)
    if kind == 1:
        return (choices.pick(_CLASSES),) * 2
    parts = choices.some(lambda: _expression(choices, literal, joint, depth - 1), 3, least=1)
    sources, meanings = zip(*parts, strict=True)
    if kind == 2:
        return f"({'|'.join(sources)})", f"(?:{'|'.join(meanings)})"
    repeat = choices.pick(_REPEATS) if kind == 3 else ""
    return f"({joint.join(sources)}){repeat}", f"(?:{''.join(meanings)}){repeat}"


def _regex(choices):
    return _expression(choices, lambda text: re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", text), "")


def _gbnf(choices):
    def literal(text):
        escapes = {"\n": r"\n", "\r": r"\r", '"': r"\"", "\\": r"\\"}
        characters = (escapes.get(c, rf"\x{ord(c):02x}" if c < " " else c) for c in text)
        return f'"{"".join(characters)}"'

    name = choices.pick(("part", "start", "a-b", "A", "rule0"))
    (first, one), (second, other) = (_expression(choices, literal, " ") for _ in range(2))
    return f"root ::= {first} {name} # note\n{name} ::= {second}\n", f"{one}{other}"


def _structural_tag(choices):
    node, meaning = _format(choices, 3)
    return {"type": "structural_tag", "format": node}, meaning


def _format(choices, depth):
    leaves = "const_string", "regex", "grammar", "json_schema", "any_text"
    nests = "sequence", "or", "optional", "star", "plus", "tag", "tags_with_separator"
    kind = choices.pick((*leaves, *nests, "triggered_tags") if depth else leaves)
    if kind in leaves:
        fields, meaning = _leaf(choices, kind)
    elif kind in ("sequence", "or"):
        nodes, meanings = zip(*choices.some(lambda: _format(choices, depth - 1), 3, 1), strict=True)
        fields, meaning = {"elements": nodes}, ("|" if kind == "or" else "").join(meanings)
    elif kind in ("optional", "star", "plus"):
        node, meaning = _format(choices, depth - 1)
        fields, meaning = {"content": node}, meaning + {"optional": "?", "star": "*"}.get(kind, "+")
    elif kind == "tag":
        fields, meaning = _tag(choices, depth, "")
    else:
        fields, meaning = _tags(choices, kind, depth)
    return {"type": kind} | fields, f"(?:{meaning})"


def _leaf(choices, kind):
    if kind == "const_string":
        text = choices.text(_WORDS, 2)
        return {"value": text}, re.escape(text)
    if kind == "json_schema":
        return {"json_schema": {"type": "boolean"}}, "true|false"
    if kind == "any_text":
        excludes = choices.some(lambda: choices.pick(_WORDS), 2)
        return {"excludes": excludes}, _without(excludes)
    source, meaning = _regex(choices) if kind == "regex" else _gbnf(choices)
    return {"pattern" if kind == "regex" else "grammar": source}, meaning


def _without(words):
    """Any text in which none of the words begins, unless it also runs past the text's end."""
    whole = [re.escape(word) for word in words if len(word) == 1]
    return f"(?:(?!{'|'.join(whole)}).)*" if whole else ".*"


def _tag(choices, depth, trigger):
    begin = trigger + choices.text(_WORDS, 2)
    ends = choices.some(lambda: choices.text(_WORDS, 2), 2, least=1)
    node, meaning = _format(choices, depth - 1)
    meaning = f"{re.escape(begin)}{meaning}(?:{'|'.join(map(re.escape, ends))})"
    return {"begin": begin, "content": node, "end": ends}, meaning


def _tags(choices, kind, depth):
    word, at_least_one, only_one = choices.pick(_WORDS), choices.one_in(2), choices.one_in(2)
    trigger = word if kind == "triggered_tags" else ""
    tags, meanings = zip(*choices.some(lambda: _tag(choices, depth, trigger), 2, 1), strict=True)
    one, fields = f"(?:{'|'.join(meanings)})", {"tags": tags}
    fields |= {"at_least_one": at_least_one, "stop_after_first": only_one}
    if not trigger:
        some = one if only_one else f"{one}(?:{re.escape(word)}{one})*"
        return fields | {"separator": word}, some if at_least_one else f"(?:{some})?"
    text = _without([trigger])
    meaning = f"{text}{one}?" if only_one else f"{text}(?:{one}{text})*"
    if at_least_one:
        meaning = one if only_one else one + meaning
    return fields | {"triggers": [trigger]}, meaning


def _damaged(choices, form, source):
    if form != "structural_tag":
        return choices.damaged(source, _SYNTAX)[:2000]
    document = json.loads(json.dumps(source))
    node = document
    while inner := [v for v in _values(node) if v and isinstance(v, dict | list)]:
        if choices.one_in(4):
            break
        node = choices.pick(inner)
    key = choices.pick(list(node) if isinstance(node, dict) else range(len(node)))
    is_text = isinstance(node[key], str) and choices.one_in(2)
    node[key] = _damaged(choices, "regex", node[key]) if is_text else choices.value(("type", "tag"))
    return document


def _values(node):
    return node.values() if isinstance(node, dict) else node


_MAKERS = {"choice": _choice, "regex": _regex, "gbnf": _gbnf, "structural_tag": _structural_tag}
