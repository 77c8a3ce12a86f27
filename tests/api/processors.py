"""A logits processor that makes any model write what a test needs, or misbehave on cue."""

import math
import os
import signal
import time

from paceline import SamplingParams
from paceline.v1.sample.logits_processor import AdapterLogitsProcessor

# SmolLM2's tokenizer over one small random layer, so that a step takes a millisecond or two.
SMALL = {
    "load_format": "dummy",
    "dtype": "float32",
    "hf_overrides": {
        "num_hidden_layers": 1,
        "hidden_size": 64,
        "intermediate_size": 64,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
        "head_dim": 64,
    },
    "kv_cache_memory_bytes": "16M",
    "max_num_batched_tokens": 256,
    "max_num_seqs": 16,
}


def forcing(token_ids, **fields):
    fields = {"temperature": 0, "max_tokens": len(token_ids), **fields}
    return SamplingParams(extra_args={"force": token_ids}, **fields)


class Scripted(AdapterLogitsProcessor):
    @classmethod
    def validate_params(cls, sampling_params):
        if "refuse" in (sampling_params.extra_args or {}):
            raise ValueError("refused on cue")

    def new_req_logits_processor(self, params):
        script = params.extra_args or {}

        def edit(output, logits):
            if len(output) == script.get("interrupt_at"):
                os.kill(os.getpid(), signal.SIGINT)
            if len(output) == script.get("hang_at"):
                time.sleep(60)
            if len(output) < len(script.get("force", ())):
                logits.fill_(-math.inf)
                logits[script["force"][len(output)]] = 0
            return logits

        return edit if script else None


class FailsToStart(Scripted):
    def __init__(self, *args):
        raise MemoryError("no room for the processor")
