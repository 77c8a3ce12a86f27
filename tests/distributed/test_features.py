"""One mixed workload, in one process and then split in each way."""

import random
from contextlib import contextmanager

import pytest
import torch

from paceline import LLM, SamplingParams
from paceline.lora.request import LoRARequest
from paceline.sampling_params import StructuredOutputsParams
from tests.speculation import heads
from tests.support import ranks
from tests.support.adapters import write_adapter
from tests.support.models import write_tiny_model

TP, PP = {"tensor_parallel_size": 2}, {"pipeline_parallel_size": 2}
LONG = {"max_tokens": 24, "ignore_eos": True}
PATTERN = StructuredOutputsParams(regex=r'\{"ok": (true|false), "n": [0-9]{6}\}')
PARAMS = [
    SamplingParams(temperature=0, logprobs=3, prompt_logprobs=2, **LONG),
    SamplingParams(seed=1, top_p=0.9, top_k=50, repetition_penalty=1.3, logprobs=0, **LONG),
    SamplingParams(seed=2, n=2, frequency_penalty=0.5, logprobs=0, **LONG),
    SamplingParams(seed=3, max_tokens=40, structured_outputs=PATTERN, logprobs=0),
    SamplingParams(temperature=0, allowed_token_ids=[5, 6, 7], logprobs=0, **LONG),  # repeats
    SamplingParams(seed=4, max_tokens=3, logprobs=0),
    SamplingParams(seed=5, logprobs=0, **LONG),
]


@pytest.fixture(scope="module")
def adapters(tmp_path_factory, uneven_llama):
    folders = [write_adapter(tmp_path_factory.mktemp("a"), uneven_llama, n)[0] for n in (1, 2)]
    return [LoRARequest(f"a{n}", n + 1, str(folder)) for n, folder in enumerate(folders)]


@contextmanager
def start(model, **options):
    """Its cache is small enough to preempt, its steps chunk prompts, and adapters take turns."""
    sizes = {"num_gpu_blocks_override": 14, "max_model_len": 160, "max_num_batched_tokens": 70}
    with LLM(str(model), dtype="float32", enable_lora=True, **sizes, **options) as llm:
        yield llm


def run(llm, adapters):
    """Returns all tokens, and all logprobs."""
    rng = random.Random(0)
    shared = [rng.randrange(1000) for _ in range(33)]
    prompts = [shared + [rng.randrange(1000) for _ in range(n)] for n in (80, 9, 1, 4, 2, 40, 12)]
    chosen = [None, adapters[0], None, None, None, adapters[1], adapters[0]]
    requests = [{"prompt_token_ids": prompt} for prompt in prompts]
    results = llm.generate(requests, PARAMS, lora_request=chosen, use_tqdm=False)
    samples = [sample for result in results for sample in result.outputs]
    positions = [*results[0].prompt_logprobs[1:], *(p for one in samples for p in one.logprobs)]
    values = [entry.logprob for position in positions for entry in position.values()]
    return [sample.token_ids for sample in samples], values


@pytest.fixture(scope="module")
def alone(uneven_llama, adapters):
    with start(uneven_llama) as llm:
        expected = run(llm, adapters)
        assert llm.llm_engine.stats.num_preemptions and llm.llm_engine.stats.prefix_cache_hits
    return expected


@pytest.fixture(scope="module")
def pipeline(uneven_llama):
    with start(uneven_llama, **PP) as llm:
        yield llm


def test_a_pipeline_changes_no_bit(pipeline, adapters, alone):
    assert run(pipeline, adapters) == alone


def test_stages_work_on_different_batches_at_once(pipeline):
    pipeline.collective_rpc(ranks.time_steps, args=[0.1])
    prompts = [{"prompt_token_ids": [token]} for token in range(4)]
    pipeline.generate(prompts, SamplingParams(max_tokens=6, ignore_eos=True), use_tqdm=False)
    first, last = pipeline.collective_rpc(ranks.step_times)
    assert [rows for rows, _, _ in first] == [2] * 12
    # Some step begins on the first stage while the last stage still has the one before.
    assert any(first[index + 1][1] < last[index][2] for index in range(1, 11, 2))


@pytest.mark.parametrize(
    ("split", "drafter"),
    [
        ({"distributed_executor_backend": "mp"}, "ngram"),
        (TP | {"compilation_config": {"cudagraph_mode": "PIECEWISE"}}, None),
        (TP, "draft_model"),
        (TP | PP, "ngram"),
        ({"pipeline_parallel_size": 3}, "draft_model"),
    ],
    ids=["one child", "tp", "tp with a drafter", "tp and pp with ngram", "pp with a drafter"],
)
def test_a_split_engine_matches(uneven_llama, adapters, alone, split, drafter):
    speculation = drafter and {"method": drafter, "num_speculative_tokens": 3, "adaptive": False}
    if drafter == "draft_model":  # the model itself: right, but for adapters and penalties
        speculation["model"] = str(uneven_llama)
    elif drafter:
        speculation["prompt_lookup_max"] = 2
    with start(uneven_llama, speculative_config=speculation, **split) as llm:
        tokens, values = run(llm, adapters)
        stats = llm.llm_engine.stats
        if drafter:
            assert 0 < sum(stats.accepted_by_position) < stats.num_draft_tokens
        else:  # from the prefix cache, so in other batches, and overlapping steps as with NCCL
            llm.llm_engine._local.core._executor._reads_at_once = False
            assert run(llm, adapters) == (tokens, values)
    assert tokens == alone[0]
    assert values == pytest.approx(alone[1], abs=1e-3)


def test_an_eagle_head_drafts_alike_for_a_split_target(tmp_path):
    sizes = {"hidden_size": heads.HIDDEN, "intermediate_size": heads.INNER}
    sizes |= {"num_hidden_layers": heads.LAYERS, "num_attention_heads": heads.HEADS}
    model, seen = write_tiny_model(tmp_path / "target", "llama", dtype=torch.float32, **sizes), []
    head = heads.RandomHead("eagle3").write(tmp_path / "head")
    config = {"method": "eagle3", "model": head, "num_speculative_tokens": 2, "adaptive": False}
    params = SamplingParams(seed=0, temperature=2, max_tokens=40, ignore_eos=True)
    for split in ({}, TP):
        with LLM(str(model), skip_tokenizer_init=True, speculative_config=config, **split) as llm:
            [result] = llm.generate({"prompt_token_ids": [3, 4, 5]}, params, use_tqdm=False)
            seen.append((result.outputs[0].token_ids, llm.llm_engine.stats.accepted_by_position))
    assert seen[0] == seen[1] and all(seen[0][1])


def test_logits_processors_see_every_token(tiny_llama):
    options = {"skip_tokenizer_init": True, "logits_processors": [ranks.NoRepeats]}
    params = SamplingParams(max_tokens=8, allowed_token_ids=list(range(10, 18)))
    with LLM(str(tiny_llama), num_gpu_blocks_override=32, **options, **PP) as llm:
        results = llm.generate([{"prompt_token_ids": [n]} for n in range(5)], params)
    assert all(sorted(r.outputs[0].token_ids) == list(range(10, 18)) for r in results)


def test_a_decoder_embeds_when_split(tmp_path):
    model, vectors = write_tiny_model(tmp_path, "qwen3"), []
    for split in ({}, TP):
        options = {"skip_tokenizer_init": True, "dtype": "float32", "convert": "embed"}
        with LLM(str(model), runner="pooling", **options, **split) as llm:
            [result] = llm.embed({"prompt_token_ids": list(range(3, 40))}, use_tqdm=False)
            vectors.append(result.outputs.embedding)
    assert vectors[1] == pytest.approx(vectors[0], abs=1e-5)
