"""Processor time to compile the constraint for many tools, and for each mask of one call."""

import argparse
import json
import time
from typing import Any

from paceline import EngineArgs
from paceline.grammar.backends import BACKENDS
from paceline.grammar.host import compile_grammar
from paceline.grammar.host_main import load_vocabulary
from paceline.messages import GrammarSpec

SIZES = (1, 8), (1, 60), (32, 12), (1024, 8)  # tools, and properties of each
KINDS: list[tuple[dict[str, Any], Any]] = [
    ({"type": "string"}, "a few words of text"),
    ({"type": "integer", "minimum": 0}, 120),
    ({"type": "boolean"}, True),
    ({"type": "array", "items": {"enum": ["read", "write"]}}, ["read"]),
]


def tool(number: int, size: int, manner: dict[str, bool]) -> tuple[dict[str, Any], str]:
    """Its tag, and a call. No two tools share a property's name, which is the worst case."""
    fields = {f"field_{number}_{index}": KINDS[index % len(KINDS)] for index in range(size)}
    properties = {name: schema for name, (schema, _) in fields.items()}
    schema = {"type": "object", "properties": properties, "required": list(fields)[:2]}
    content = {"type": "json_schema", "json_schema": schema} | manner
    tag = {"begin": f"<call=tool_{number}>", "content": content, "end": "</call>"}
    values = {name: value for name, (_, value) in fields.items()}
    return tag, f"{tag['begin']}{json.dumps(values)}{tag['end']}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="guidance", choices=["guidance", "xgrammar"])
    parser.add_argument("--manner", default="lenient", choices=["lenient", "any_order", "ordered"])
    parser.add_argument("--most-tools", type=int, default=1024)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options = parser.parse_args()
    vocabulary = load_vocabulary(EngineArgs(options.model))
    backend = BACKENDS[options.backend](vocabulary)
    manner = {} if options.manner == "ordered" else {options.manner: True}
    print(f"{'tools':>6}{'properties':>12}{'compile s':>11}{'mask ms':>9}")
    for count, size in (pair for pair in SIZES if pair[0] <= options.most_tools):
        tags, calls = zip(*(tool(number, size, manner) for number in range(count)), strict=True)
        source = {"format": {"type": "triggered_tags", "triggers": ["<call="], "tags": tags}}
        token_ids = vocabulary.spell(calls[-1].encode())
        started = time.process_time()
        grammar = GrammarSpec("structural_tag", json.dumps(source))
        matcher = compile_grammar(backend, grammar, vocabulary)()
        compiled = time.process_time()
        for token_id in token_ids:
            matcher.allowed()
            if not matcher.accept(token_id):
                raise SystemExit("A valid call was refused.")
        each = (time.process_time() - compiled) / len(token_ids)
        print(f"{count:>6}{size:>12}{compiled - started:>11.3f}{each * 1000:>9.2f}", flush=True)


if __name__ == "__main__":
    main()
