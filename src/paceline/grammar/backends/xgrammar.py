"""XGrammar: every form. It works out most of each mask while compiling."""

import json
import re
from typing import Any

from paceline.grammar import schema, tags
from paceline.grammar.backends.base import MAX_WHITESPACE, Backend, Matcher, MatcherFactory
from paceline.grammar.backends.regexes import adapt_pasted_pattern, escaped, plain_regex
from paceline.grammar.errors import Unsupported
from paceline.grammar.schema.keywords import walk
from paceline.grammar.vocabulary import TokenSet, Vocabulary
from paceline.messages import GrammarSpec, grammar_form

# In its GBNF: a string or a class, or else a rule of a grammar made from a regex.
_RULE_NAME = re.compile(r'("(?:\\.|[^"\\])*"|\[(?:\\.|[^\]\\])*\])|\broot')
_RULES = schema.Rules(
    "xgrammar",
    keywords=schema.BASIC_KEYWORDS | schema.BOUNDS,
    formats=schema.FORMATS,
    needs_simple=True,
    adapt=lambda part: adapt_pasted_pattern(part, "xgrammar"),
)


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
        if grammar.whitespace:
            raise Unsupported("The xgrammar backend has no whitespace_pattern. Leave it out.")
        if grammar.form == "json":
            return json.dumps(_prepared(json.loads(grammar.source), grammar), ensure_ascii=False)
        if grammar.form == "regex":
            return plain_regex(grammar.source, "xgrammar")
        if grammar.form == "choice":
            return "|".join(map(escaped, json.loads(grammar.source)))
        if grammar.form == "structural_tag":
            document = json.loads(grammar.source)
            tags.parse(document)
            return json.dumps(_checked_formats(_new_form(document), grammar), ensure_ascii=False)
        return grammar.source

    def compile(self, grammar: GrammarSpec, translated: str) -> MatcherFactory:
        compiler = self._compiler
        try:
            if grammar.form == "json":
                compiled = compiler.compile_grammar(
                    self._json_grammar(json.loads(translated), grammar)
                )
            elif grammar.form == "structural_tag":
                formats = self._with_json_as_grammars(json.loads(translated), grammar)
                document = {"type": "structural_tag", "format": formats}
                compiled = compiler.compile_structural_tag(json.dumps(document, ensure_ascii=False))
            else:
                method = {"gbnf": compiler.compile_grammar, "lark": compiler.compile_lark}
                compiled = method.get(grammar.form, compiler.compile_regex)(translated)
        except (RuntimeError, ValueError) as error:
            reason = re.sub(r"^\[[\d:]+\] \S+:\d+: ", "", str(error).strip())[:600]
            message = f"The xgrammar backend cannot compile the {grammar.noun}: {reason}"
            raise Unsupported(message) from None
        return lambda: _Matcher(self._library.GrammarMatcher(compiled), self._size)

    def _json_grammar(self, prepared: dict[str, Any], grammar: GrammarSpec) -> str:
        """GBNF. Inside a schema the library matches `(ab+)?` and the like too widely, so each
        pattern is a stand-in there, and is then replaced by the rules of the regex alone."""
        patterns: dict[str, str] = {}
        for part in walk(prepared):
            if "pattern" in part:
                part["pattern"] = patterns.setdefault(part["pattern"], f"pattern{len(patterns)}x+")
            elif part.keys() & {"minLength", "maxLength"}:  # or control characters would get in
                counts = f"{part.pop('minLength', 0)},{part.pop('maxLength', '')}"
                part["pattern"] = rf'([^"\\\x00-\x1f]|\\["\\/bfnrt]){{{counts}}}'
        is_compact = grammar.whitespace == ""
        made = self._library.Grammar.from_json_schema(
            json.dumps(prepared, ensure_ascii=False),
            any_whitespace=not is_compact,
            separators=(",", ":") if is_compact else None,
            max_whitespace_cnt=None if is_compact else MAX_WHITESPACE,
            strict_mode=False,
        )
        text = str(made)
        for pattern, stand_in in patterns.items():
            name = stand_in.removesuffix("+")
            text = text.replace(f'Regex("{stand_in}", json_string=true)', name)
            if stand_in in text:
                raise ValueError("this version of it writes patterns in an unknown way")
            text += _renamed(str(self._library.Grammar.from_regex(pattern)), name)
        return text

    def _with_json_as_grammars(self, value: Any, grammar: GrammarSpec) -> Any:
        """Its json_schema format would not follow the whitespace options."""
        if isinstance(value, list):
            return [self._with_json_as_grammars(item, grammar) for item in value]
        if not isinstance(value, dict):
            return value
        if value.get("type") == "json_schema":
            return {"type": "grammar", "grammar": self._json_grammar(value["json_schema"], grammar)}
        return {key: self._with_json_as_grammars(item, grammar) for key, item in value.items()}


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


def _renamed(rules: str, name: str) -> str:
    return "\n" + _RULE_NAME.sub(lambda found: found[1] or name, rules)


def _prepared(document: Any, grammar: GrammarSpec) -> dict[str, Any]:
    return schema.prepare(document, _RULES, grammar.closed_objects)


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
        return {"type": kind, "json_schema": _prepared(value["json_schema"], grammar)}
    if kind == "regex":
        return {"type": kind, "pattern": plain_regex(value["pattern"], "xgrammar")}
    if kind == "grammar" and grammar_form(value["grammar"]) == "lark":
        return {"type": kind, "grammar": value["grammar"], "syntax": "lark"}
    return {k: _checked_formats(item, grammar) for k, item in value.items() if item is not None}
