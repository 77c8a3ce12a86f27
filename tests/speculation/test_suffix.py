"""Drafts from earlier replies: who gets them, for how long, and in how much memory."""

import json
import random
import tracemalloc

import pytest
import torch

from paceline import EngineArgs, SamplingParams
from paceline.config.drafter import EXCERPT_TOKENS, read_speculation
from paceline.engine.hashes import root_hash
from paceline.ops import match_suffix
from paceline.speculation.replies import Replies
from tests.server.launch import serving
from tests.speculation.support import num_accepted, start
from tests.support.parity import FAST_PLATFORMS

SUFFIX = {"method": "suffix", "num_speculative_tokens": 8, "adaptive": False}
# Such a reply hardly repeats itself, so its drafts can only hold if they are from an earlier one.
NOISE = {"temperature": 2.0, "seed": 1, "max_tokens": 60, "ignore_eos": True}
FEW, MOST = 3, 40


def reply(llm, salt=None, **settings):
    """Its tokens, and how many of them were drafts."""
    prompt = {"prompt_token_ids": [5, 6, 7]} | ({"cache_salt": salt} if salt else {})
    before = num_accepted(llm)
    [result] = llm.generate(prompt, SamplingParams(**NOISE | settings), use_tqdm=False)
    return result.outputs[0].token_ids, num_accepted(llm) - before


@pytest.mark.parametrize("platform", FAST_PLATFORMS)
def test_a_reply_is_drafted_from_only_under_its_salt_and_until_a_reset(target, platform):
    """There is one row, so each request takes over the one that has just held an excerpt."""
    with start(target, SUFFIX, platform=platform, max_num_seqs=1) as llm:
        for salt in ("a", "b", None):
            (first, fresh), (second, repeated) = reply(llm, salt), reply(llm, salt)
            assert first == second and fresh < FEW and repeated > MOST
        assert reply(llm, "a")[1] > MOST
        assert llm.reset_prefix_cache()
        assert reply(llm, "a")[1] < FEW


def test_api_keys_do_not_draft_from_each_other(target, tmp_path):
    flags = "--dtype=float32", "--max-model-len=128", "--kv-cache-memory-bytes=8M"
    flags += "--speculative-config", json.dumps(SUFFIX), "--api-key", "one", "two"
    with serving(tmp_path, target, *flags, key="one") as server:
        accepted, totals = [], [0]
        for key in ("one", "one", "two", "two"):
            server.http.headers["authorization"] = f"Bearer {key}"
            server.post("/v1/completions", prompt=[5, 6, 7], **NOISE)
            totals.append(server.metric("spec_decode_num_accepted_tokens_total"))
            accepted.append(totals[-1] - totals[-2])
    assert accepted[0] == accepted[2] < FEW and min(accepted[1], accepted[3]) > MOST


def test_a_reply_longer_than_an_excerpt_is_followed_to_its_end(target):
    size = 2 * EXCERPT_TOKENS
    longer = {"max_position_embeddings": size + 8}
    with start(target, SUFFIX, max_model_len=size + 8, hf_overrides=longer) as llm:
        (first, _), (second, repeated) = (reply(llm, max_tokens=size) for _ in range(2))
    assert first == second and repeated > 8 / 9 * size - 8


def test_every_sequence_of_a_large_batch_has_its_turn(target):
    sizes = {"max_num_seqs": 40, "num_gpu_blocks_override": 256, "max_num_batched_tokens": 512}
    with start(target, SUFFIX, **sizes) as llm:
        assert reply(llm, n=40)[1] < 40 * FEW
        assert reply(llm, n=40)[1] > 40 * MOST


def test_over_tensor_and_pipeline_ranks(target):
    with start(target, SUFFIX, tensor_parallel_size=2, pipeline_parallel_size=2) as llm:
        (first, fresh), (second, repeated) = (reply(llm, n=3) for _ in range(2))
    assert first == second and fresh < 3 * FEW and repeated > 3 * MOST


@pytest.mark.parametrize(
    ("keys", "prefix_caching", "keeps"),
    [
        ({"suffix_decoding_max_spec_factor": 2, "suffix_decoding_min_token_prob": 0.1}, True, True),
        ({"suffix_decoding_max_cached_requests": 0}, True, False),
        ({"suffix_decoding_corpus_tokens": 0}, True, False),
        ({}, False, False),
        ({"suffix_decoding_corpus_tokens": 99}, False, True),
    ],
)
def test_whether_replies_are_kept(keys, prefix_caching, keeps):
    config = {"method": "suffix"} | keys
    args = EngineArgs("unused", speculative_config=config, enable_prefix_caching=prefix_caching)
    assert read_speculation(args).suffix.keeps_replies == keeps


@pytest.mark.parametrize(("max_tokens", "max_replies"), [(5000, 10**6), (10**5, 50)])
def test_memory_is_bounded_and_the_oldest_replies_go(max_tokens, max_replies):
    rng, replies = random.Random(0), Replies(max_tokens, max_replies)
    texts = [(root_hash(str(n)), rng.choices(range(50_000), k=100)) for n in range(600)]
    tracemalloc.start()
    try:
        for owner, text in texts:
            replies.add(owner, text)
        used, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert used < 100_000  # 600 replies have 240,000 bytes of tokens alone
    found = [any(replies.find(o, text[:end], 1) for end in range(20, 30)) for o, text in texts]
    assert found == [False] * 550 + [True] * 50


def test_a_slot_of_the_index_never_leads_to_another_owner():
    """These two hash alike."""
    replies, one, other, text = Replies(100, 10), bytes(16), bytes(15) + b"x", [*range(30)]
    replies.add(other, [1, 1])
    replies.add(one, text)
    assert replies.find(one, text[:20], 16)[1] == 19
    assert replies.find(other, text[:20], 1) is None


@pytest.mark.parametrize(
    ("history", "excerpt", "expected"),
    [
        ([1, 2, 3, 4, 9, 8, 3, 5, 1, 7, 3], [], [3, 4, 9, 8]),  # across a changed token
        ([1, 2, 5, 1, 2, 6, 7, 1, 2], [], [4, 6, 7, 1]),  # the latest
        ([7, 1, 2, 1], [], [2, 2, 1, 2]),  # past the row's end
        ([1, 2, 5, 1, 2], [1, 2, 8, 9], [4, 8, 9, 0]),  # the excerpt, in a tie
        ([1, 2, 5, 1, 2], [3, 2, 8, 9], [4, 5, 1, 2]),
        ([1, 2, 3], [2, 3], [0, 0, 0, 0]),  # nothing follows
    ],
)
def test_matching_by_example(history, excerpt, expected):
    out, tokens = torch.zeros(1, 4, dtype=torch.int32), torch.tensor([history + [9] * 3])
    schedule, ints = torch.zeros(1, 3, dtype=torch.int32), torch.zeros(1, 5, dtype=torch.int32)
    computed, excerpts = torch.tensor([len(history) - 1]), torch.tensor([[len(excerpt), *excerpt]])
    match_suffix.plain(out, schedule, computed, ints, tokens, excerpts, num_seqs=1, depth=3)
    assert out.tolist() == [expected] and tokens.tolist() == [history + expected[1:]]
