"""lm-format-enforcer: schemas, regexes and choices, parsed character by character in Python."""

import json
import re
from contextlib import suppress
from itertools import product
from typing import Any

from paceline.exceptions import install_command
from paceline.grammar.backends.base import MAX_WHITESPACE, Backend, Matcher, MatcherFactory
from paceline.grammar.backends.enforcer_json import RegexParser, library_schema
from paceline.grammar.backends.json_grammar import JsonWriter, Notation
from paceline.grammar.backends.json_syntax import JsonSyntax, Place
from paceline.grammar.backends.notations import Gbnf, Regex
from paceline.grammar.backends.regexes import escaped, plain_regex
from paceline.grammar.errors import Unsupported
from paceline.grammar.vocabulary import TokenSet, Vocabulary, token_set
from paceline.messages import GrammarSpec

_NAME = "lm-format-enforcer"


class _SpacedRegex(Regex):
    spaces = Notation.spaces  # as the library's own parser allows


class Enforcer(Backend):
    module = "lmformatenforcer"
    install = install_command(_NAME)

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
        if grammar.form == "json":
            document = json.loads(grammar.source)
            values = JsonWriter(Gbnf(), grammar).values(document)
            schema = None if grammar.whitespace else library_schema(values)
            return json.dumps(schema or _SpacedRegex.parts(grammar, document))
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
        schema = json.loads(translated) if grammar.form == "json" else None
        try:
            if isinstance(schema, dict):
                parser = library.JsonSchemaParser(schema, config)
            elif schema:
                parser = RegexParser.of(schema, config.alphabet)
            else:
                parser = library.RegexParser(translated, config)
        except Exception as error:  # it raises nothing narrower
            message = f"The {_NAME} backend cannot compile the {grammar.noun}: {error!r:.600}"
            raise Unsupported(message) from None
        enforcer = library.TokenEnforcer(self._tokens, parser)
        parser.config = config  # the enforcer has just replaced it
        syntax = None
        if isinstance(schema, dict):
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
