import random

from paceline import SamplingParams
from paceline.messages import TRANSFER_KINDS
from tests.speculation import support

SCORED = SamplingParams(temperature=0.8, seed=1, max_tokens=6, ignore_eos=True, logprobs=5)
HOST = {"kv_offloading_size": 1 / 16}
HIT = 64  # tokens of a prompt below that lie in whole blocks


def prompt(seed, length=70):
    return random.Random(seed).choices(range(3, 300), k=length)


def start(model, speculation=None, **options):
    """The cache holds one prompt and a half, and few snapshots."""
    sizes = {"num_gpu_blocks_override": 8, "max_num_seqs": 2, "max_num_batched_tokens": 48}
    sizes |= {"platform": "cpu", "skip_tokenizer_init": True}
    return support.start(model, speculation, **sizes | options)


def ask(llm, token_ids, **options):
    """The number of tokens found in the cache, and every bit of the answer."""
    [result] = support.generate(llm, SCORED, [token_ids], **options)
    return result.num_cached_tokens, (result.outputs[0].token_ids, result.outputs[0].logprobs)


def transfers(llm):
    return dict(zip(TRANSFER_KINDS, llm.llm_engine.stats.transfers_by_kind, strict=True))


def entries(store):
    """Oldest first."""
    return sorted(store.glob("*/*.kv"), key=lambda path: path.stat().st_mtime_ns)
