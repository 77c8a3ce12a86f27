"""outlines-core: schemas, regexes and choices, as a table of each state's tokens."""

import json
from typing import Any

from paceline.exceptions import install_command
from paceline.grammar.backends.base import Backend, Matcher, MatcherFactory
from paceline.grammar.backends.notations import Regex
from paceline.grammar.backends.regexes import escaped, plain_regex
from paceline.grammar.errors import Unsupported
from paceline.grammar.vocabulary import TokenSet, Vocabulary, token_set
from paceline.messages import GrammarSpec


class Outlines(Backend):
    module = "outlines_core"
    install = install_command("outlines")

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
            return Regex.of(grammar, json.loads(grammar.source))
        if grammar.form == "regex":
            return plain_regex(grammar.source, "outlines")
        if grammar.form == "choice":
            return "|".join(map(escaped, json.loads(grammar.source)))
        raise Unsupported(f"The outlines backend cannot enforce a {grammar.noun}. Use guidance.")

    def compile(self, grammar: GrammarSpec, translated: str) -> MatcherFactory:
        try:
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
