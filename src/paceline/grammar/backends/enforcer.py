"""lm-format-enforcer: schemas, regexes and choices, parsed character by character in Python."""

import json
import re
from contextlib import suppress
from itertools import product
from typing import Any

from paceline.grammar import schema
from paceline.grammar.backends.base import MAX_WHITESPACE, Backend, Matcher, MatcherFactory
from paceline.grammar.backends.json_syntax import JsonSyntax, Place
from paceline.grammar.backends.regexes import escaped, needs_escape, plain_regex
from paceline.grammar.errors import Unsupported
from paceline.grammar.schema.simple import spell_out_anything
from paceline.grammar.vocabulary import TokenSet, Vocabulary, token_set
from paceline.messages import GrammarSpec

_NAME = "lm-format-enforcer"


def _adapt(part: dict[str, Any]) -> str | None:
    spell_out_anything(part)  # it has no reading of {}
    values = part.get("enum", ())
    if part.get("type") == "object" and part.get("additionalProperties") is False:
        part.setdefault("properties", {})  # or it would allow any
    if {type(value) for value in values} not in (set(), {str}, {int}):
        return "an enum of other than strings or integers"
    names = [*part.get("properties", ()), *(v for v in values if isinstance(v, str))]
    if any(not name[:1].strip() or needs_escape(name) for name in names):
        return "a property name or enum value that is empty, starts with a space or needs an escape"
    if 0 in (part.get("maxLength"), part.get("maxItems")) or part.get("items") is False:
        return "a maxLength or maxItems of 0"
    return None


_RULES = schema.Rules(
    _NAME,
    keywords=schema.BASIC_KEYWORDS - {"prefixItems", "pattern", "format"},
    formats=frozenset(),
    needs_simple=True,
    keeps_integer=lambda number: True,
    adapt=_adapt,
)


class Enforcer(Backend):
    module = "lmformatenforcer"
    requirement = f"'paceline[{_NAME}]'"

    def __init__(self, vocabulary: Vocabulary) -> None:
        import lmformatenforcer

        self._library = lmformatenforcer
        _keep_integers_whole(lmformatenforcer.jsonschemaparser.NumberParsingState)
        # It reads characters, so a token that holds a part of one is never allowed.
        self._texts: dict[int, str] = {}
        for token_id, text in enumerate(vocabulary.texts):
            with suppress(UnicodeDecodeError):
                if text:
                    self._texts[token_id] = text.decode()
        self._syntaxes = {
            options: JsonSyntax(self._texts, *options)
            for options in product((False, True), repeat=2)
        }
        tokens = [(token_id, text, True) for token_id, text in self._texts.items()]
        self._tokens = lmformatenforcer.TokenEnforcerTokenizerData(
            tokens, lambda ids: "", [], use_bitmask=False, vocab_size=vocabulary.size
        )

    @classmethod
    def translate(cls, grammar: GrammarSpec) -> str:
        if grammar.whitespace:
            raise Unsupported(f"The {_NAME} backend has no whitespace_pattern. Leave it out.")
        if grammar.form == "json":
            return json.dumps(
                schema.prepare(json.loads(grammar.source), _RULES, grammar.closed_objects)
            )
        if grammar.form == "regex":
            return plain_regex(grammar.source, _NAME)
        if grammar.form == "choice":
            return "|".join(map(escaped, json.loads(grammar.source)))
        raise Unsupported(f"The {_NAME} backend cannot enforce a {grammar.noun}. Use guidance.")

    def compile(self, grammar: GrammarSpec, translated: str) -> MatcherFactory:
        library = self._library
        config = library.CharacterLevelParserConfig(
            alphabet=self._tokens.tokenizer_alphabet,
            max_consecutive_whitespaces=MAX_WHITESPACE,
            force_json_field_order=False,
            max_json_array_length=0,
        )
        try:
            if grammar.form == "json":
                parser = library.JsonSchemaParser(json.loads(translated), config)
            else:
                parser = library.RegexParser(translated, config)
        except Exception as error:  # it raises nothing narrower
            message = f"The {_NAME} backend cannot compile the {grammar.noun}: {error!r:.600}"
            raise Unsupported(message) from None
        enforcer = library.TokenEnforcer(self._tokens, parser)
        parser.config = config  # the enforcer has just replaced it
        syntax = None
        if grammar.form == "json":
            syntax = self._syntaxes[grammar.whitespace == "", "Length" in translated]
        return lambda: _Matcher(enforcer, parser, self._texts, syntax)


def _keep_integers_whole(number_parser: Any) -> None:
    """The library takes -0.5 and 1e-3 for integers. Only this grammar process sees the change."""
    lenient = number_parser.get_allowed_characters

    def get_allowed_characters(parser: Any) -> str:
        allowed: str = lenient(parser)
        return allowed if parser.allow_floating_point else re.sub("[.eE]", "", allowed)

    number_parser.get_allowed_characters = get_allowed_characters


class _Matcher(Matcher):
    """Parsers are immutable, so a list of them is all that rollback needs."""

    def __init__(
        self, enforcer: Any, parser: Any, texts: dict[int, str], syntax: JsonSyntax | None
    ) -> None:
        self._enforcer = enforcer
        self._texts = texts
        self._syntax = syntax
        self._states = [(parser, Place.OUTSIDE)]

    def allowed(self) -> TokenSet:
        enforcer = self._enforcer
        enforcer.root_parser, place = self._states[-1]
        enforcer.prefix_states.clear()
        allowed = token_set(enforcer.get_allowed_tokens([]).allowed_tokens)
        return allowed & self._syntax.allowed(place) if self._syntax else allowed

    def can_end(self) -> bool:
        return bool(self._states[-1][0].can_end())

    def accept(self, token_id: int) -> bool:
        text, (parser, place) = self._texts.get(token_id, ""), self._states[-1]
        following = self._syntax.after(place, text) if self._syntax else place
        if not text or following is None:
            return False
        for character in text:
            # Its masks skip this check within free text, where spaces are not limited.
            is_free = character != '"' and parser.shortcut_key() is not None
            if not is_free and character not in parser.get_allowed_characters():
                return False
            parser = parser.add_character(character)
        self._states.append((parser, following))
        return True

    def rollback(self, count: int) -> None:
        del self._states[-count:]
