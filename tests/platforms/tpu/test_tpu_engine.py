"""Whole engines through the TPU platform on XLA's CPU device. None may compile once started.

With JAX_PLATFORMS=cuda, they run on its GPU device.
"""

import json
import random
from contextlib import contextmanager

import pytest
import torch

from paceline import LLM, SamplingParams
from paceline.exceptions import ConfigError
from paceline.lora.request import LoRARequest
from paceline.sampling_params import StructuredOutputsParams
from tests.api.processors import Scripted, forcing
from tests.models.test_families import write
from tests.models.test_pooling import embeddings, network, pooled, write_encoder, write_modules
from tests.support.adapters import write_adapter
from tests.support.models import write_tiny_model
from tests.support.parity import NUM_OUTPUTS, check, random_prompts, real_prompts
from tests.worker.test_windows import TIGHT, write_gemma

jax = pytest.importorskip("jax")
pytestmark = pytest.mark.slow

SMALL = {"block_size": 16, "max_model_len": 176, "num_gpu_blocks_override": 64, "dtype": "float32"}
ONE_BUCKET = {"max_num_seqs": 4, "max_num_batched_tokens": 8, "skip_tokenizer_init": True}
SCORED = {"seed": 1, "max_tokens": NUM_OUTPUTS, "ignore_eos": True, "logprobs": 5}


@contextmanager
def compilations():
    """Collects the name of each program that XLA compiles, by JAX's own account."""
    names = []

    def listen(event, seconds, **details):
        if event == "/jax/core/compile/backend_compile_duration":
            names.append(details["fun_name"])

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


@pytest.fixture
def started(caplog):
    @contextmanager
    def start(model, **options):
        with compilations() as early:
            llm = LLM(model, platform="tpu", **SMALL | options)
        with llm, compilations() as late:
            yield llm
        assert early and not late
        assert "XLA compiles" not in caplog.text  # a gap that another engine's program filled

    return start


def generate(llm, prompts, params, **options):
    return llm.generate(prompts, params, use_tqdm=False, **options)


def test_smollm_matches_transformers_and_follows_a_schema(started, smollm):
    schema = {
        "type": "object",
        "properties": {"city": {"enum": ["Paris", "Rome"]}, "is_capital": {"type": "boolean"}},
        "required": ["city", "is_capital"],
        "additionalProperties": False,
    }
    constrained = SamplingParams(
        seed=0, top_p=0.9, max_tokens=60, structured_outputs=StructuredOutputsParams(json=schema)
    )
    prompts = real_prompts()
    # Prompt scores take a path of their own, so one batch goes without them.
    with started(smollm, max_num_seqs=8, max_num_batched_tokens=32) as llm:
        assert llm.llm_engine.info.device.startswith("XLA's")
        *results, reply = generate(
            llm, [*prompts, "Paris as JSON:"], [SamplingParams(**SCORED)] * 4 + [constrained]
        )
        results += generate(llm, prompts[:2], SamplingParams(prompt_logprobs=5, **SCORED))
    check(smollm, results)
    assert set(json.loads(reply.outputs[0].text)) == set(schema["required"])


def random_params(rng):
    choices = {
        "temperature": rng.choice([0, 0.7, 1.3]),
        "top_k": rng.randint(1, 50),
        "top_p": 0.8,
        "min_p": 0.05,
        "presence_penalty": 0.5,
        "frequency_penalty": -0.3,
        "repetition_penalty": 1.4,
        "min_tokens": 2,
        "logit_bias": {token: rng.random() for token in range(rng.randint(1, 400))},
        "allowed_token_ids": rng.sample(range(1000), 300),
        "prompt_logprobs": rng.choice([0, 3, 40]),
        **rng.choice([{"logprobs": rng.choice([0, 5, 40])}, {"logprob_token_ids": [7, 9]}]),
    }
    chosen = {name: value for name, value in choices.items() if rng.random() < 0.3}
    return SamplingParams(seed=rng.randrange(2**40), max_tokens=rng.randint(2, 9), **chosen)


def test_any_mix_of_requests_draws_what_the_reference_does(started, tiny_llama):
    rng, batches = random.Random(0), []
    for size, longest in [(1, 3), (3, 150), (9, 20), (24, 3), (40, 60), (20, 1)]:
        prompts = [rng.choices(range(1000), k=rng.randint(1, longest)) for _ in range(size)]
        batches.append((prompts, [random_params(rng) for _ in prompts]))
    batches.append(([[seq, 5] for seq in range(20)], SamplingParams(seed=0)))  # too many to graph
    options = {"max_num_seqs": 20, "max_num_batched_tokens": 50, "max_logprobs": 40}
    options |= {"skip_tokenizer_init": True, "cudagraph_capture_sizes": [4, 12, 40]}

    def outputs(llm):
        return [result.outputs[0] for batch in batches for result in generate(llm, *batch)]

    with started(tiny_llama, **options) as llm:
        actual = outputs(llm)
    with LLM(tiny_llama, platform="reference", **SMALL | options) as llm:
        expected = outputs(llm)
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.token_ids == theirs.token_ids
        assert ours.cumulative_logprob == pytest.approx(theirs.cumulative_logprob, abs=1e-3)


@pytest.mark.parametrize("case", ["gemma4_text", "mimo_v2_flash", "muse_glimmer"])
def test_shared_keys_sinks_and_gates(started, tmp_path, case):
    with started(write(tmp_path, case), **ONE_BUCKET) as llm:
        check(tmp_path, generate(llm, random_prompts()[1:], SamplingParams(**SCORED)))


def test_experts_and_a_window_in_bfloat16_leave_no_array_behind(started, tmp_path):
    # A token takes every expert, so rounding cannot change its route.
    experts = {"num_local_experts": 3, "num_experts_per_tok": 3, "intermediate_size": 72}
    model = write_tiny_model(tmp_path, "mixtral", sliding_window=24, **experts)
    before = len(jax.live_arrays())
    options = ONE_BUCKET | {"dtype": "auto", "num_gpu_blocks_override": None}
    with started(model, gpu_memory_utilization=0.9, **options) as llm:
        results = generate(llm, random_prompts(), SamplingParams(**SCORED))
        assert llm.llm_engine.info.dtype == "bfloat16"
    check(model, results, bfloat16_on="cpu")
    assert len(jax.live_arrays()) <= before


@pytest.mark.parametrize("case", ["gpt_oss", "laguna"])
def test_newer_mixtures(started, tmp_path, case):
    with started(write(tmp_path, case), **ONE_BUCKET) as llm:
        results = generate(llm, random_prompts(), SamplingParams(**SCORED))
    check(tmp_path, results)


def test_a_prompt_longer_than_the_cache_runs_as_its_windows_free_blocks(started, tmp_path):
    with started(write_gemma(tmp_path), **TIGHT | ONE_BUCKET) as llm:
        results = generate(llm, random_prompts(), SamplingParams(**SCORED))
    check(tmp_path, results)


def test_adapters_take_turns_in_a_slot_beside_a_custom_processor(started, tiny_llama, tmp_path):
    models = {None: tiny_llama}
    for number in (1, 2):
        path, merged = write_adapter(tmp_path / str(number), tiny_llama, number)
        models[LoRARequest(str(number), number, path)] = merged
    with started(tiny_llama, enable_lora=True, logits_processors=[Scripted], **ONE_BUCKET) as llm:
        prompts = [random_prompts()[1]] * len(models)
        results = generate(llm, prompts, SamplingParams(**SCORED), lora_request=list(models))
        [forced] = generate(llm, [[5, 6]], forcing([9, 8, 7]))
    for folder, result in zip(models.values(), results, strict=True):
        check(folder, [result])
    assert list(forced.outputs[0].token_ids) == [9, 8, 7]


def test_an_engine_outlives_ctrl_c_just_after_its_cache_is_donated(tiny_llama, monkeypatch):
    launch, params = jax.stages.Compiled.__call__, SamplingParams(temperature=0, max_tokens=4)

    def interrupted(compiled, *arguments):
        results = launch(compiled, *arguments)
        if len(arguments) > 15:  # only a whole step has so many
            raise KeyboardInterrupt
        return results

    with LLM(tiny_llama, platform="tpu", **SMALL | ONE_BUCKET) as llm:
        [before] = generate(llm, [[5, 6, 7]], params)
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(jax.stages.Compiled, "__call__", interrupted)
            generate(llm, [[8, 9]], params)
        [after] = generate(llm, [[5, 6, 7]], params)
    assert after.outputs[0].token_ids == before.outputs[0].token_ids


def test_an_encoder_embeds(started, tmp_path):
    model = write_modules(write_encoder(tmp_path, "bert"), "mean_tokens", last="")
    prompts = [prompt[:length] for prompt in random_prompts()[:2] for length in (1, 7, 30)]
    with started(model, max_model_len=32, max_num_batched_tokens=32) as llm:
        actual = embeddings(llm, prompts)
    expected = pooled(network(model), prompts, "mean_tokens")
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "float16"}, "bfloat16, float32"),
        ({"kv_cache_dtype": "fp8"}, "kv_cache_dtype fp8 is not supported"),
        ({"model_impl": "transformers"}, "does not support models run through transformers"),
        ({"attention_backend": "TRITON_ATTN"}, "XLA, PALLAS"),
    ],
)
def test_what_it_lacks_is_refused(tiny_llama, options, message):
    with pytest.raises(ConfigError, match=message):
        LLM(tiny_llama, platform="tpu", skip_tokenizer_init=True, **options)
