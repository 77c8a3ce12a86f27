"""How many of a real model's replies to real schemas run until max_tokens.

FOLDER is as for benchmarks.grammar.schemas. The schemas are taken from it at even steps.
"""

import argparse
import json
from collections import Counter
from pathlib import Path

from benchmarks.grammar.schemas import fault_in, read_schemas
from paceline import LLM, SamplingParams
from paceline.exceptions import ValidationError

_SHOWN_CHARS = 800  # of a schema, in its prompt


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--count", type=int, default=60)
    parser.add_argument("--max-tokens", type=int, default=256)
    parser.add_argument(
        "--open", action="store_true", help="allow keys that a schema does not list"
    )
    options = parser.parse_args()
    schemas = [schema for _, schema in read_schemas(options.folder)]
    schemas = schemas[:: max(len(schemas) // options.count, 1)][: options.count]
    closing = {"disable_additional_properties": False} if options.open else {}

    counts: Counter[str] = Counter()
    with LLM(options.model, max_model_len=2048, kv_cache_memory_bytes="1G", cpu_threads=1) as llm:
        accepted, chats, params = [], [], []
        for schema in schemas:
            shape = {"json": schema} | closing
            try:
                probe = SamplingParams(max_tokens=1, structured_outputs=shape)
                llm.generate("JSON:", probe, use_tqdm=False)
            except ValidationError:
                counts["refused"] += 1
                continue
            shown = json.dumps(schema)[:_SHOWN_CHARS]
            accepted.append(schema)
            chats.append([{"role": "user", "content": f"Write an example in JSON of: {shown}"}])
            fields = {"max_tokens": options.max_tokens, "temperature": 0}
            params.append(SamplingParams(structured_outputs=shape, **fields))
        for schema, result in zip(accepted, llm.chat(chats, params, use_tqdm=False), strict=True):
            [output] = result.outputs
            is_invalid = output.finish_reason == "stop" and fault_in(output.text, schema)
            counts["invalid" if is_invalid else str(output.finish_reason)] += 1
    print(", ".join(f"{count} {word}" for word, count in counts.most_common()))


if __name__ == "__main__":
    main()
