"""llguidance: every form, compiled in milliseconds."""

import json
import re
from collections.abc import Callable
from typing import Any

from paceline.grammar import tags
from paceline.grammar.backends.base import Backend, Matcher, MatcherFactory
from paceline.grammar.backends.lark import LarkWriter, gbnf_to_lark, literal, regex_terminal
from paceline.grammar.backends.notations import Lark
from paceline.grammar.errors import GrammarError, Unsupported
from paceline.grammar.vocabulary import TokenSet, Vocabulary
from paceline.messages import GrammarSpec

_MAX_MESSAGE_CHARS = 600
# The library's defaults suit one that runs in the engine's thread, and end a reply midway at a
# choice among a thousand tools or properties. Here the host's limits on time and memory apply.
_LIMITS: dict[str, Any] = {
    "max_items_in_row": 100_000,
    "step_max_items": 5_000_000,
    "initial_lexer_fuel": 20_000_000,
    "step_lexer_fuel": 20_000_000,
    "max_grammar_size": 5_000_000,
}
_SETS_TEMPERATURE = re.compile(r"(?m)^[ \t]*+[?!\w-]++[ \t]*+\[[^\]\n]*\btemperature\b")


class Guidance(Backend):
    module = "llguidance"
    install = "`pip install --upgrade llguidance`"

    def __init__(self, vocabulary: Vocabulary) -> None:
        import llguidance

        self._library = llguidance
        wrapper = llguidance.TokenizerWrapper(_TokenizerView(vocabulary))
        self._tokenizer = llguidance.LLTokenizer(wrapper)
        self._limits = llguidance.LLParserLimits(**_LIMITS, verbose_errors=False)

    @classmethod
    def translate(cls, grammar: GrammarSpec) -> str:
        source = grammar.source
        nested: dict[str, str] = {}
        may_force, json_rules = not grammar.any_spelling, Lark()
        if grammar.form == "json":
            lark = "start: " + json_rules.add(grammar, tags.Embedded("json", json.loads(source)))
        elif grammar.form == "regex":
            lark = f"start: {regex_terminal(source)}"
        elif grammar.form == "choice":
            lark = f"start: CHOICE\nCHOICE: {' | '.join(map(literal, json.loads(source)))}"
        elif grammar.form == "structural_tag":
            writer = LarkWriter(grammar, json_rules)
            lark, nested = writer.write(tags.parse(json.loads(source))), writer.nested
            may_force &= not writer.has_open_lexeme  # or the search for forced bytes may never end
        else:
            lark = gbnf_to_lark(source) if grammar.form == "gbnf" else source
        if any(map(_SETS_TEMPERATURE.search, [lark, *nested.values()])):
            raise GrammarError("A Lark rule cannot set a temperature. Set the request's.")
        lark = "\n".join([lark, *json_rules.lines()])
        if not may_force:
            lark += '\n%llguidance {"no_forcing": true}\n'
        parts = [{"name": name, "lark_grammar": text} for name, text in nested.items()]
        return json.dumps({"grammars": [{"lark_grammar": lark}, *parts]})

    def compile(self, grammar: GrammarSpec, translated: str) -> MatcherFactory:
        first = self._library.LLMatcher(
            self._tokenizer, translated, log_level=0, limits=self._limits
        )
        # A warning is about something that would be ignored.
        if problem := first.get_error() or next(iter(first.get_grammar_warnings()), ""):
            raise _refusal(grammar, problem)
        return lambda: _Matcher(first.deep_copy())


class _Matcher(Matcher):
    def __init__(self, matcher: Any) -> None:
        self._matcher = matcher

    def allowed(self) -> TokenSet:
        mask = self._matcher.compute_bitmask()
        if self._matcher.is_error() and "NoExtensionBias" in self._matcher.get_error():
            return 0  # a dead end
        self._check()
        return int.from_bytes(mask, "little")

    def can_end(self) -> bool:
        return bool(self._matcher.is_accepting())

    def accept(self, token_id: int) -> bool:
        count: int = self._matcher.try_consume_tokens([token_id])
        self._check()
        return count == 1

    def rollback(self, count: int) -> None:
        self._matcher.rollback(count)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            reason = _brief(self._matcher.get_error())
            raise Unsupported(f"The guidance backend cannot follow the grammar: {reason}")


class _TokenizerView:
    """The attributes that `llguidance.TokenizerWrapper` reads."""

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._spell: Callable[[bytes], list[int]] = vocabulary.spell
        self.eos_token_id = vocabulary.eos_token_ids[0]
        self.tokens = vocabulary.pieces
        self.special_token_ids = sorted(vocabulary.special_ids)

    def __call__(self, text: bytes) -> list[int]:
        return self._spell(text)


def _refusal(grammar: GrammarSpec, problem: str) -> GrammarError:
    message = f"The guidance backend cannot compile the {grammar.noun}: {_brief(problem)}"
    is_malformed = re.search("Unsatisfiable|regex parse error", problem) or grammar.form == "lark"
    return GrammarError(message) if is_malformed else Unsupported(message)


def _brief(problem: str) -> str:
    """Without the listing of the grammar, which for most forms is not what the user wrote."""
    lines = [line.strip() for line in problem.splitlines() if not re.match(r"\s*\d+ \|", line)]
    text = " ".join(line for line in lines if line.strip("^ |"))
    return re.sub(r"^at 1\(8\): (failed to compile JSON schema: )?|<non-verbose/>", "", text)[
        :_MAX_MESSAGE_CHARS
    ].strip()
