"""How many real JSON schemas each backend accepts, and whether what it then writes is valid.

FOLDER holds .json files of one schema each, or .jsonl files of {"source": ..., "schema": ...}.
The model is one layer of random weights behind a real tokenizer, so only the masks make its text
fit. A bias toward closing tokens lets most samples finish. Half of the samples are drawn with
disable_additional_properties, since a random model would otherwise seldom pick a named property.
The jsonschema library judges each finished sample against the schema as it was given.
"""

import argparse
import json
import sys
import zlib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jsonschema
from referencing import Registry

from paceline import LLM, SamplingParams
from paceline.config.structured import BACKENDS
from paceline.exceptions import ValidationError
from paceline.grammar.schema import FORMATS

COLUMNS = ("accepted", "refused", "samples", "finished", "invalid", "failed")
SMALL_LAYERS = {
    "num_hidden_layers": 1,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": 64,
}


def read_schemas(folder: Path) -> Iterator[tuple[str, Any]]:
    for path in sorted(folder.rglob("*.json")):
        yield path.name, json.loads(path.read_text("utf-8-sig"))
    for path in sorted(folder.rglob("*.jsonl")):
        for line in filter(str.strip, path.read_text("utf-8-sig").split("\n")):
            entry = json.loads(line)
            yield entry["source"], entry["schema"]


def closing_bias(llm: LLM) -> dict[int, float]:
    tokenizer = llm.get_tokenizer()
    bias = {tokenizer.eos_token_id: 9.0}
    for token_id in range(len(tokenizer)):
        text = tokenizer.token_bytes(token_id)
        if text in (b'"', b"}", b"]", b","):
            bias[token_id] = 9.0
        elif text in (b":", b"@", b"/"):  # these end the open parts of an address
            bias[token_id] = 6.0
        elif text.isspace():
            bias[token_id] = -4.0
    return bias


def fault_in(text: str, schema: Any) -> str | None:
    kind = jsonschema.validators.validator_for(schema)
    formats = jsonschema.FormatChecker(())
    known = jsonschema.Draft202012Validator.FORMAT_CHECKER.checkers
    formats.checkers = {name: check for name, check in known.items() if name in FORMATS}
    try:  # an empty registry fetches nothing
        kind(schema, format_checker=formats, registry=Registry()).validate(json.loads(text))
    except (json.JSONDecodeError, jsonschema.ValidationError) as error:
        return str(error).splitlines()[0][:200]
    return None


def survey(backend: str, schemas: list[tuple[str, Any]], options: argparse.Namespace) -> Counter:
    counts: Counter[str] = Counter()
    with LLM(
        options.model,
        load_format="dummy",
        hf_overrides=SMALL_LAYERS,
        kv_cache_memory_bytes="64M",
        cpu_threads=1,
        structured_outputs_config={"backend": backend, "compile_timeout": options.compile_timeout},
    ) as llm:
        fields = {"n": options.samples, "max_tokens": options.max_tokens}
        fields["logit_bias"] = closing_bias(llm)
        for source, schema in schemas:
            seed = options.seed + zlib.crc32(source.encode())
            params = [
                SamplingParams(
                    structured_outputs={"json": schema, "disable_additional_properties": closed},
                    seed=seed + closed * options.samples,
                    **fields,
                )
                for closed in (False, True)
            ]
            try:
                results = llm.generate(["JSON:"] * 2, params, use_tqdm=False)
            except ValidationError as error:
                counts["refused"] += 1
                if options.verbose:
                    print(f"{backend} refused {source}: {error}", file=sys.stderr)
                continue
            counts["accepted"] += 1
            for output in (output for result in results for output in result.outputs):
                counts["samples"] += 1
                counts["finished"] += output.finish_reason == "stop"
                if output.finish_reason == "error":
                    counts["failed"] += 1
                    print(f"{backend} failed on {source}: {output.stop_reason}", file=sys.stderr)
                elif output.finish_reason == "stop" and (fault := fault_in(output.text, schema)):
                    counts["invalid"] += 1
                    print(f"{backend} broke {source}: {fault}\n{output.text!r}", file=sys.stderr)
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--backends", nargs="+", default=["auto", *BACKENDS])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--samples", type=int, default=2, help="with and without other properties")
    parser.add_argument("--max-tokens", type=int, default=400)
    parser.add_argument("--compile-timeout", type=float, default=10)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--verbose", action="store_true", help="print each refusal")
    options = parser.parse_args()
    schemas = list(read_schemas(options.folder))
    if not schemas:
        parser.error(f"{options.folder} holds no .json or .jsonl file")

    print(f"{'backend':20}" + "".join(f"{name:>10}" for name in COLUMNS))
    num_invalid = 0
    for backend in options.backends:
        counts = survey(backend, schemas, options)
        print(f"{backend:20}" + "".join(f"{counts[name]:>10}" for name in COLUMNS), flush=True)
        num_invalid += counts["invalid"]
    sys.exit(1 if num_invalid else 0)


if __name__ == "__main__":
    main()
