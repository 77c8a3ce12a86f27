"""llguidance: every form, compiled in milliseconds."""

import json
import math
import re
from collections.abc import Callable
from typing import Any

from paceline.grammar import schema, tags
from paceline.grammar.backends.base import MAX_WHITESPACE, Backend, Matcher, MatcherFactory
from paceline.grammar.backends.lark import LarkWriter, gbnf_to_lark, literal, regex_terminal
from paceline.grammar.errors import GrammarError, Unsupported
from paceline.grammar.schema.formats import FORMAT_PATTERNS
from paceline.grammar.schema.keywords import fits_int64
from paceline.grammar.vocabulary import TokenSet, Vocabulary
from paceline.messages import GrammarSpec

_MAX_MESSAGE_CHARS = 600
_SETS_TEMPERATURE = re.compile(r"(?m)^[ \t]*+[?!\w-]++[ \t]*+\[[^\]\n]*\btemperature\b")


def _adapt(part: dict[str, Any]) -> str | None:
    if part.get("format") in FORMAT_PATTERNS and "pattern" not in part:
        part["pattern"] = f"^{FORMAT_PATTERNS[part.pop('format')]}$"
    is_open = part.get("additionalProperties") is not False or "patternProperties" in part
    if is_open and part.get("minProperties", 0) > len({*part.get("required", ())}) + 1:
        return "a minProperties that one property, written again and again, would seem to meet"
    return _round_bounds_inward(part)


def _keeps_integer(number: float) -> bool:
    """The library reads a number as a float, and casts that to 64 bits."""
    return fits_int64(number) and min(int(float(number)), 2**63 - 1) == number


def _round_bounds_inward(part: dict[str, Any]) -> str | None:
    """Where floats skip integers, the nearest one may be on the wrong side of a bound."""
    for keyword in sorted(schema.BOUNDS & part.keys()):
        bound, inward = part[keyword], math.inf if keyword.endswith("inimum") else -math.inf
        is_exact = abs(bound) < 2**53 or (keyword.startswith("m") and _keeps_integer(bound))
        if fits_int64(bound) and not is_exact:
            part[keyword] = bound = int(math.nextafter(bound, inward))
        if not fits_int64(bound) and (bound > 0) == (inward > 0):
            return f"a {keyword} that leaves no 64-bit integer"
    return None


_RULES = schema.Rules(
    "guidance",
    keywords=schema.BASIC_KEYWORDS
    | schema.BOUNDS
    | {"allOf", "multipleOf", "patternProperties", "minProperties", "maxProperties"},
    formats=schema.FORMATS,
    keeps_integer=_keeps_integer,
    adapt=_adapt,
)


class Guidance(Backend):
    module = "llguidance"
    requirement = "llguidance"

    def __init__(self, vocabulary: Vocabulary) -> None:
        import llguidance

        self._library = llguidance
        wrapper = llguidance.TokenizerWrapper(_TokenizerView(vocabulary))
        self._tokenizer = llguidance.LLTokenizer(wrapper)
        self._limits = llguidance.LLParserLimits(verbose_errors=False)

    @classmethod
    def translate(cls, grammar: GrammarSpec) -> str:
        source = grammar.source

        def json_rule(value: Any) -> str:
            prepared = schema.prepare(value, _RULES, grammar.closed_objects)
            return "%json " + json.dumps(prepared | {"x-guidance": _json_options(grammar)})

        nested: dict[str, str] = {}
        may_force = not grammar.any_spelling
        if grammar.form == "json":
            lark = f"start: {json_rule(json.loads(source))}"
        elif grammar.form == "regex":
            lark = f"start: {regex_terminal(source)}"
        elif grammar.form == "choice":
            lark = f"start: CHOICE\nCHOICE: {' | '.join(map(literal, json.loads(source)))}"
        elif grammar.form == "structural_tag":
            writer = LarkWriter(json_rule)
            lark, nested = writer.write(tags.parse(json.loads(source))), writer.nested
            may_force &= not writer.has_open_lexeme  # or the search for forced bytes may never end
        else:
            lark = gbnf_to_lark(source) if grammar.form == "gbnf" else source
        if any(map(_SETS_TEMPERATURE.search, [lark, *nested.values()])):
            raise GrammarError("A Lark rule cannot set a temperature. Set the request's.")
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


def _json_options(grammar: GrammarSpec) -> dict[str, Any]:
    if grammar.whitespace == "":
        return {"whitespace_flexible": False}
    return {"whitespace_pattern": grammar.whitespace or rf"[ \t\r\n]{{1,{MAX_WHITESPACE}}}"}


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
