"""Wherever a grammar's masks have let a reply go, it can still end as JSON that fits the schema.

A walk takes random allowed tokens of a real tokenizer, and then searches for an ending.
To walk outside schemas: python -m tests.fuzz.walks FOLDER. The folder holds .json files of one
schema each, or .jsonl files with a line of {"source": ..., "schema": ...} for each.
"""

import argparse
import json
import random
import re
import sys
from collections import Counter
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import jsonschema
import numpy as np
from referencing import Registry
from referencing.exceptions import Unresolvable

from paceline import EngineArgs
from paceline.grammar.backends import BACKENDS
from paceline.grammar.errors import GrammarError
from paceline.grammar.host import compile_grammar
from paceline.grammar.host_main import load_vocabulary
from paceline.grammar.schema import FORMATS
from paceline.messages import GrammarSpec
from tests.fuzz.schemas import loads_unless_repeated

_LONGEST_WALK = 80  # tokens, before the search for an ending
_LONGEST_SEARCH = 3000  # moves
_FORMAT_ENDINGS = "a@a", "a:a", "a::a", "P1D", "T1H"


class DeadEnd(Exception):
    pass


class _Hints(NamedTuple):
    """What no random search would find, such as the end of a string that fits `.*\\.json$`."""

    keys: list[str]  # the required ones, in quotes
    endings: list[str]  # of strings, with the closing quote

    @classmethod
    def of(cls, schema):
        names, examples = [], list(_FORMAT_ENDINGS)
        for part in _objects_in(schema):
            names += part["required"] if isinstance(part.get("required"), list) else ()
            keyed = part.get("patternProperties")
            for pattern in part.get("pattern"), *(keyed if isinstance(keyed, dict) else ()):
                with suppress(TypeError, re.error):
                    examples += [_example(re._parser.parse(pattern), way)[-100:] for way in (0, -1)]
        tails = {text[start:] for text in examples for start in range(len(text))}
        quoted = partial(json.dumps, ensure_ascii=False)
        endings = [quoted(tail)[1:] for tail in sorted(tails, key=lambda tail: (len(tail), tail))]
        return cls(sorted({*map(quoted, names)}), endings)


class Walker:
    def __init__(self, backend, vocabulary):
        self._backend, self._vocabulary = backend, vocabulary
        texts = vocabulary.texts
        self._byte_ids = {text[0]: i for i, text in enumerate(texts) if len(text) == 1}
        # A draw is from one of these, since among all tokens the punctuation would never come up.
        self._groups = [
            np.array([bool(re.fullmatch(shape, text)) for text in texts])
            for shape in (rb'[",\]}]', rb'\s*[",:\[\]{}\\]+\S?', rb"[!-~]", rb"(?s).+")
        ]

    def outcomes(self, schema, rng, num_walks):
        """For each walk, a word for how it ended and its text. Half have only named properties."""
        hints = _Hints.of(schema)
        for is_closed in False, True:
            grammar = GrammarSpec("json", json.dumps(schema), closed_objects=is_closed)
            try:
                new_matcher = compile_grammar(self._backend, grammar, self._vocabulary)
            except GrammarError as error:
                yield "refused", str(error)
                return
            for _ in range(num_walks // 2):
                yield self._outcome(new_matcher(), schema, hints, rng)

    def _outcome(self, matcher, schema, hints, rng):
        path = []
        try:
            for _ in range(rng.randrange(_LONGEST_WALK)):
                self._take(matcher, path, rng.choice(self._groups), rng)
            for _ in range(_LONGEST_SEARCH):
                if matcher.can_end():
                    break
                if not self._close(matcher, path, hints, rng):
                    self._take(matcher, path, self._groups[2], rng)
        except (DeadEnd, GrammarError) as error:
            return "dead end", f"{self._vocabulary.join(path)} {error}"
        if not matcher.can_end():
            return "unfinished", repr(self._vocabulary.join(path)[:2000])
        text = self._vocabulary.join(path).decode()
        fault = _fault_in(text, schema)
        return ("invalid", f"{text!r}: {fault}") if fault else ("valid", text)

    def _take(self, matcher, path, group, rng):
        """A random token of the mask, from the group if it has one."""
        packed = matcher.allowed().to_bytes(self._vocabulary.mask_bytes, "little")
        bits = np.unpackbits(np.frombuffer(packed, np.uint8), bitorder="little").view(bool)
        allowed = bits[: len(group)] & self._groups[-1]
        for candidates in allowed & group, allowed:
            if len(ids := np.flatnonzero(candidates)):
                path.append(int(ids[rng.randrange(len(ids))]))
                if not matcher.accept(path[-1]):
                    raise DeadEnd("The mask allowed the last token, and the grammar did not.")
                return
        if not matcher.can_end():
            raise DeadEnd

    def _close(self, matcher, path, hints, rng):
        """Writes whatever ends the string, array or object that is open, if it can."""
        if rng.random() < 0.1:  # or 0.000 would never get another digit, nor the key "a" a "b"
            return False
        if _is_in_string(self._vocabulary.join(path)):
            texts = ['"', *hints.endings]
        else:  # required keys come first, since an optional one may recurse
            texts = ["}", "]", ",", ":", "null", *rng.sample(hints.keys, len(hints.keys)), '"', "0"]
        for text in texts:
            ids = [self._byte_ids.get(byte) for byte in text.encode()]
            taken = next((n for n, i in enumerate(ids) if i is None or not matcher.accept(i)), None)
            if taken is None:
                path += ids
                return True
            if taken:
                matcher.rollback(taken)
        return False


def _is_in_string(text):
    return re.sub(rb"\\.", b"", text).count(b'"') % 2 == 1


def _objects_in(value):
    if isinstance(value, dict):
        yield value
    if isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _objects_in(inner)


def _example(parsed, branch):
    """A short match of a parsed regex, by this branch of each choice."""
    text = ""
    for kind, value in parsed:
        if kind.name in ("MAX_REPEAT", "MIN_REPEAT"):
            text += _example(value[2], branch) * min(value[0], 100)
        elif kind.name in ("SUBPATTERN", "BRANCH"):
            text += _example(value[3] if kind.name == "SUBPATTERN" else value[1][branch], branch)
        elif kind.name in ("LITERAL", "NOT_LITERAL", "IN", "ANY"):
            one = re._compiler.compile(re._parser.SubPattern(parsed.state, [(kind, value)]))
            text += next(filter(one.match, "a0" + "".join(map(chr, range(32, 256)))), "")
    return text


def _fault_in(text, schema):
    formats = jsonschema.FormatChecker(())
    known = jsonschema.Draft202012Validator.FORMAT_CHECKER.checkers
    formats.checkers = {name: check for name, check in known.items() if name in FORMATS}
    kind = jsonschema.validators.validator_for(schema)
    try:  # an empty registry fetches nothing
        kind(schema, format_checker=formats, registry=Registry()).validate(json.loads(text))
    except (json.JSONDecodeError, jsonschema.ValidationError) as error:
        is_numeric = getattr(error, "validator", None) in _NUMERIC
        if not (is_numeric and loads_unless_repeated(text) is NotImplemented):
            return str(error).splitlines()[0][:200]
    except Unresolvable:  # in a keyword that has no effect, such as an `if` without `then`
        pass
    return None


# As a float, a number of many digits can fall on the other side of these.
_NUMERIC = "multipleOf", "exclusiveMinimum", "exclusiveMaximum"


def _read_schemas(folder):
    for path in sorted(folder.rglob("*.json")):
        yield path.name, json.loads(path.read_bytes())
    for path in sorted(folder.rglob("*.jsonl")):
        for entry in map(json.loads, filter(bytes.strip, path.read_bytes().splitlines())):
            yield entry["source"], entry["schema"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--walks", type=int, default=20, help="for each schema")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options = parser.parse_args()
    vocabulary = load_vocabulary(EngineArgs(options.model))
    walker, counts = Walker(BACKENDS["guidance"](vocabulary), vocabulary), Counter()
    for source, schema in _read_schemas(options.folder):
        counts["schemas"] += 1
        rng = random.Random(f"{options.seed} {source}")
        for word, text in walker.outcomes(schema, rng, options.walks):
            counts[word] += 1
            if word != "valid":
                print(f"{source}: {word}: {text}", file=sys.stderr)
    print(", ".join(f"{count} {word}" for word, count in counts.items()) or "No schemas.")
    sys.exit(not counts["valid"] or bool(counts.keys() - {"schemas", "refused", "valid"}))


if __name__ == "__main__":
    main()
