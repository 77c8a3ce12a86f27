import json
from functools import cache

import jsonschema
import psutil

from paceline import SamplingParams
from paceline.grammar.backends import BACKENDS
from paceline.grammar.host import compile_grammar
from paceline.messages import GrammarSpec
from tests.fuzz.matching import VOCABULARY

PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 12},
        "adult": {"type": "boolean"},
        "pets": {"type": "array", "items": {"enum": ["cat", "dog"]}, "maxItems": 2},
    },
    "required": ["name", "adult", "pets"],
    "additionalProperties": False,
}


def shaped(constraint, **fields):
    return SamplingParams(structured_outputs=constraint, **{"max_tokens": 300, "seed": 0} | fields)


def complete(llm, params, prompt="Hello"):
    [result] = llm.generate(prompt, params, use_tqdm=False)
    return result.outputs[0]


def check_json(text, schema):
    validator = jsonschema.validators.validator_for(schema)
    value = json.loads(text)
    validator(schema, format_checker=validator.FORMAT_CHECKER).validate(value)
    return value


def compiled(backend, vocabulary, form, source, **options):
    text = source if isinstance(source, str) else json.dumps(source)
    return compile_grammar(backend, GrammarSpec(form, text, **options), vocabulary)


@cache
def over_bytes(name):
    """A backend whose tokens are single bytes, for which any schema compiles quickly."""
    return BACKENDS[name](VOCABULARY)


def matches(new_matcher, token_ids):
    """By the masks, which are what a model meets."""
    matcher = new_matcher()
    for token_id in token_ids:
        if not matcher.allowed() >> token_id & 1:
            return False
        assert matcher.accept(token_id)
    return matcher.can_end()


def grammar_processes():
    """The launchers and hosts below this process."""
    found = set()
    for child in psutil.Process().children(recursive=True):
        try:
            if "paceline.grammar.host_main" in child.cmdline():
                found.add(child)
        except psutil.Error:
            continue
    return found
