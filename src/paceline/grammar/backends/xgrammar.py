"""XGrammar: every form. It works out most of each mask while compiling."""

import json
import re
from typing import Any

from paceline.exceptions import install_command
from paceline.grammar import tags
from paceline.grammar.backends import bare_text
from paceline.grammar.backends.base import MAX_WHITESPACE, Backend, Matcher, MatcherFactory
from paceline.grammar.backends.notations import Gbnf
from paceline.grammar.backends.regexes import escaped, plain_regex
from paceline.grammar.errors import Unsupported
from paceline.grammar.vocabulary import TokenSet, Vocabulary
from paceline.messages import GrammarSpec, grammar_form


class XGrammar(Backend):
    module = "xgrammar"
    install = install_command("xgrammar")

    def __init__(self, vocabulary: Vocabulary) -> None:
        import xgrammar

        self._library: Any = xgrammar
        self._size = vocabulary.size
        # It takes a token with no bytes for a special one.
        info = xgrammar.TokenizerInfo(
            vocabulary.texts, vocab_size=self._size, stop_token_ids=[*vocabulary.eos_token_ids]
        )
        self._compiler: Any = xgrammar.GrammarCompiler(info, max_threads=1, cache_enabled=False)

    @classmethod
    def translate(cls, grammar: GrammarSpec) -> str:
        if grammar.form == "json":
            return Gbnf.of(grammar, tags.Embedded("json", json.loads(grammar.source)))
        if grammar.form == "regex":
            return plain_regex(grammar.source, "xgrammar")
        if grammar.form == "choice":
            return "|".join(map(escaped, json.loads(grammar.source)))
        if grammar.form == "structural_tag":
            document = json.loads(grammar.source)
            tags.parse(document)
            formats = _checked_formats(_new_form(document), grammar)
            return json.dumps({"type": "structural_tag", "format": formats}, ensure_ascii=False)
        return grammar.source

    def compile(self, grammar: GrammarSpec, translated: str) -> MatcherFactory:
        compiler = self._compiler
        methods = {
            "json": compiler.compile_grammar,
            "gbnf": compiler.compile_grammar,
            "lark": compiler.compile_lark,
            "structural_tag": compiler.compile_structural_tag,
        }
        try:
            compiled = methods.get(grammar.form, compiler.compile_regex)(translated)
        except (RuntimeError, ValueError) as error:
            reason = re.sub(r"^\[[\d:]+\] \S+:\d+: ", "", str(error).strip())[:600]
            message = f"The xgrammar backend cannot compile the {grammar.noun}: {reason}"
            raise Unsupported(message) from None
        return lambda: _Matcher(self._library.GrammarMatcher(compiled), self._size)


class _Matcher(Matcher):
    def __init__(self, matcher: Any, size: int) -> None:
        import numpy as np

        self._matcher = matcher
        self._bitmask = np.zeros((1, -(-size // 32)), np.int32)

    def allowed(self) -> TokenSet:
        self._matcher.fill_next_token_bitmask(self._bitmask)
        return int.from_bytes(self._bitmask.tobytes(), "little")

    def can_end(self) -> bool:
        return bool(self._matcher.is_completed())

    def accept(self, token_id: int) -> bool:
        return bool(self._matcher.accept_token(token_id))

    def rollback(self, count: int) -> None:
        self._matcher.rollback(count)


def _new_form(document: dict[str, Any]) -> Any:
    if "format" in document:
        return document["format"]
    structures = [
        {
            "begin": entry["begin"],
            "content": {"type": "json_schema", "json_schema": entry["schema"]},
            "end": entry["end"],
        }
        for entry in document["structures"]
    ]
    return {"type": "triggered_tags", "triggers": document["triggers"], "tags": structures}


def _sequence(*elements: Any) -> dict[str, Any]:
    return {"type": "sequence", "elements": list(elements)}


def _without_tracking(unordered: dict[str, Any]) -> dict[str, Any]:
    """The library cannot remember which parts it has seen. So they come in any order and any
    number, unless some are required and that is to be exact: then they keep their order.
    """
    parts, required = unordered.get("parts") or [], unordered.get("required") or []
    others = [unordered["others"]] if unordered.get("others") else []
    separator = unordered.get("separator") or {"type": "const_string", "value": ""}
    if not (required and unordered.get("exact")):
        one = {"type": "or", "elements": [*parts, *others]}
        some = _sequence(one, {"type": "star", "content": _sequence(separator, one)})
        return some if required else {"type": "optional", "content": some}
    first, ordered = min(required), []
    for index, part in enumerate(parts):
        if index != first:
            part = _sequence(part, separator) if index < first else _sequence(separator, part)
        ordered.append(part if index in required else {"type": "optional", "content": part})
    return _sequence(
        *ordered, *({"type": "star", "content": _sequence(separator, o)} for o in others)
    )


def _without_triggers(triggered: dict[str, Any]) -> dict[str, Any]:
    """The library refuses a tag with no end whose content has no bound on its length."""
    excludes = triggered["triggers"] + (triggered.get("excludes") or [])
    text = {"type": "any_text", "excludes": excludes}
    ways = [
        tag
        if tag["end"]
        else _sequence({"type": "const_string", "value": tag["begin"]}, tag["content"])
        for tag in ({"type": "tag"} | tag for tag in triggered["tags"])
    ]
    one = _sequence(text, {"type": "or", "elements": ways})
    if triggered.get("stop_after_first"):
        return {"type": "or", "elements": [text, one]}
    return _sequence({"type": "star", "content": one}, text)


def _checked_formats(value: Any, grammar: GrammarSpec) -> Any:
    if isinstance(value, list):
        return [_checked_formats(item, grammar) for item in value]
    if not isinstance(value, dict):
        return value
    kind = value.get("type")
    if kind == "json_schema":
        return {"type": "grammar", "grammar": Gbnf.of(grammar, tags.read_json_schema(value))}
    if kind == "bare_text":
        return {"type": "grammar", "grammar": bare_text.as_grammar(tags.read_bare_text(value))}
    if kind == "unordered":
        return _checked_formats(_without_tracking(value), grammar)
    is_triggered = kind == "triggered_tags" and not value.get("at_least_one")
    if is_triggered and not all(tag["end"] for tag in value["tags"]):
        return _checked_formats(_without_triggers(value), grammar)
    if kind == "whitespace":
        return {"type": "regex", "pattern": rf"[ \t\r\n]{{0,{MAX_WHITESPACE}}}"}
    if kind == "plus":
        one = _checked_formats(value["content"], grammar)
        if not value.get("separator"):
            return {"type": kind, "content": one}
        later = _sequence({"type": "const_string", "value": value["separator"]}, one)
        return _sequence(one, {"type": "star", "content": later})
    if kind == "regex":
        return {"type": kind, "pattern": plain_regex(value["pattern"], "xgrammar")}
    if kind == "grammar" and grammar_form(value["grammar"]) == "lark":
        return {"type": kind, "grammar": value["grammar"], "syntax": "lark"}
    return {k: _checked_formats(item, grammar) for k, item in value.items() if item is not None}
