"""XGrammar: every form. It works out most of each mask while compiling."""

import json
import re
from typing import Any

from paceline.grammar import tags
from paceline.grammar.backends.base import Backend, Matcher, MatcherFactory
from paceline.grammar.backends.notations import Gbnf
from paceline.grammar.backends.regexes import escaped, plain_regex
from paceline.grammar.errors import Unsupported
from paceline.grammar.vocabulary import TokenSet, Vocabulary
from paceline.messages import GrammarSpec, grammar_form


class XGrammar(Backend):
    module = "xgrammar"
    requirement = "'paceline[xgrammar]'"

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


def _checked_formats(value: Any, grammar: GrammarSpec) -> Any:
    if isinstance(value, list):
        return [_checked_formats(item, grammar) for item in value]
    if not isinstance(value, dict):
        return value
    kind = value.get("type")
    if kind == "json_schema":
        return {"type": "grammar", "grammar": Gbnf.of(grammar, tags.read_json_schema(value))}
    if kind == "regex":
        return {"type": kind, "pattern": plain_regex(value["pattern"], "xgrammar")}
    if kind == "grammar" and grammar_form(value["grammar"]) == "lark":
        return {"type": kind, "grammar": value["grammar"], "syntax": "lark"}
    return {k: _checked_formats(item, grammar) for k, item in value.items() if item is not None}
