"""outlines-core: schemas, regexes and choices, as a table of each state's tokens."""

import json
from graphlib import CycleError, TopologicalSorter
from typing import Any

from paceline.grammar import schema
from paceline.grammar.backends.base import Backend, Matcher, MatcherFactory
from paceline.grammar.backends.regexes import (
    adapt_pasted_pattern,
    escaped,
    needs_escape,
    plain_regex,
)
from paceline.grammar.errors import Unsupported
from paceline.grammar.schema.formats import FORMAT_PATTERNS
from paceline.grammar.schema.keywords import REF_PREFIX, walk
from paceline.grammar.schema.simple import spell_out_anything
from paceline.grammar.vocabulary import TokenSet, Vocabulary, token_set
from paceline.messages import GrammarSpec


def _adapt(part: dict[str, Any]) -> str | None:
    spell_out_anything(part)  # its regex for {} lacks the outer parentheses
    if _is_recursive(part.get("$defs", {})):
        return "a recursive $ref"
    if any(map(needs_escape, part.get("properties", ()))):
        return "a property name that needs an escape"
    if part.get("items") is False:
        return "items: false"
    if part.get("additionalProperties") is False:
        del part["additionalProperties"]  # it writes no others once there are `properties`
        part.setdefault("properties", {})
    return adapt_pasted_pattern(part, "outlines")


def _is_recursive(definitions: dict[str, Any]) -> bool:
    """The library would cut the recursion short, and drop what is required at the cut."""
    uses = {
        REF_PREFIX + name: [part["$ref"] for part in walk(definition) if "$ref" in part]
        for name, definition in definitions.items()
    }
    try:
        TopologicalSorter(uses).prepare()
    except CycleError:
        return True
    return False


_RULES = schema.Rules(
    "outlines",
    keywords=schema.BASIC_KEYWORDS - {"prefixItems"},
    formats=frozenset(FORMAT_PATTERNS),
    needs_simple=True,
    adapt=_adapt,
)


class Outlines(Backend):
    module = "outlines_core"
    requirement = "'paceline[outlines]'"

    def __init__(self, vocabulary: Vocabulary) -> None:
        import outlines_core

        self._library = outlines_core
        ids_by_text: dict[bytes, list[int]] = {}
        for token_id, text in enumerate(vocabulary.texts):
            if text:
                ids_by_text.setdefault(text, []).append(token_id)
        self._vocabulary = outlines_core.Vocabulary(vocabulary.eos_token_ids[0], ids_by_text)

    @classmethod
    def translate(cls, grammar: GrammarSpec) -> str:
        if grammar.form == "json":
            prepared = schema.prepare(json.loads(grammar.source), _RULES, grammar.closed_objects)
            return json.dumps(prepared, ensure_ascii=False)
        if grammar.form == "regex":
            return plain_regex(grammar.source, "outlines")
        if grammar.form == "choice":
            return "|".join(map(escaped, json.loads(grammar.source)))
        raise Unsupported(f"The outlines backend cannot enforce a {grammar.noun}. Use guidance.")

    def compile(self, grammar: GrammarSpec, translated: str) -> MatcherFactory:
        try:
            if grammar.form == "json":
                spaces = grammar.whitespace
                spaces = "[ ]?" if spaces is None else spaces and f"(?:{spaces})?"
                translated = self._library.json_schema.build_regex_from_schema(translated, spaces)
            index = self._library.Index(translated, self._vocabulary)
        except (TypeError, ValueError) as error:
            reason = str(error)[:600]
            message = f"The outlines backend cannot compile the {grammar.noun}: {reason}"
            raise Unsupported(message) from None
        masks: dict[int, TokenSet] = {}
        return lambda: _Matcher(index, masks)


class _Matcher(Matcher):
    def __init__(self, index: Any, masks: dict[int, TokenSet]) -> None:
        self._index = index
        self._masks = masks  # by state, for all of a grammar's matchers
        self._states = [index.get_initial_state()]

    def allowed(self) -> TokenSet:
        state = self._states[-1]
        if state not in self._masks:
            self._masks[state] = token_set(self._index.get_allowed_tokens(state) or ())
        return self._masks[state]

    def can_end(self) -> bool:
        return bool(self._index.is_final_state(self._states[-1]))

    def accept(self, token_id: int) -> bool:
        state = self._index.get_next_state(self._states[-1], token_id)
        if state is not None:
            self._states.append(state)
        return state is not None

    def rollback(self, count: int) -> None:
        del self._states[-count:]
