"""Whole engines on the emulator, against transformers in float32."""

import gc

import pytest
import torch

from paceline import LLM, SamplingParams
from paceline.cli import main
from paceline.exceptions import ConfigError
from paceline.lora.request import LoRARequest
from paceline.platforms.ascend import graphs
from tests.models.test_families import write
from tests.models.test_mixtures import write_untied
from tests.models.test_pooling import network, pooled, write_encoder, write_modules
from tests.support.adapters import write_adapter
from tests.support.models import logits_of, write_tiny_model
from tests.support.npu import CODES
from tests.support.parity import CPU_TOLERANCE, NUM_OUTPUTS, check, generate, random_prompts
from tests.worker.test_windows import TIGHT, write_gemma

SMALL = {"block_size": 16, "max_model_len": 176, "num_gpu_blocks_override": 64, "max_num_seqs": 4}
SMALL |= {"max_num_batched_tokens": 50, "skip_tokenizer_init": True, "platform": "ascend"}
GREEDY = SamplingParams(temperature=0, max_tokens=NUM_OUTPUTS, ignore_eos=True, logprobs=5)
FUSED = "npu_fused_infer_attention_score"


@pytest.fixture(scope="module")
def models(tiny_qwen3, tmp_path_factory):
    folders = {"dense": tiny_qwen3, "moe": write(tmp_path_factory.mktemp("moe"), "qwen3_moe")}
    gc.collect()
    gc.freeze()  # each engine collects as it closes, and would walk all of transformers
    return folders


@pytest.fixture
def gemma_in_float16(monkeypatch):
    """A tiny Gemma does not overflow, and float16 holds its layers to a finer limit."""
    monkeypatch.setattr("paceline.worker.setup._OVERFLOW_FLOAT16", ())


def start(model, mode=None, sizes=(2, 4, 64), **options):
    config = {"cudagraph_capture_sizes": list(sizes)} | ({"cudagraph_mode": mode} if mode else {})
    return LLM(str(model), compilation_config=config, **SMALL | {"dtype": "float16"} | options)


def run(llm, params=GREEDY, prompts=None, **options):
    return llm.generate(prompts or random_prompts(), params, use_tqdm=False, **options)


def tokens_of(results):
    return [list(result.outputs[0].token_ids) for result in results]


def check_greedy(model, results):
    """Each token is transformers' best, or ties with it within the rounding of float16."""
    for result, tokens in zip(results, tokens_of(results), strict=True):
        known, drawn = [*result.prompt_token_ids, *tokens], slice(-len(tokens) - 1, -1)
        logits, is_tied = logits_of(model, known)[drawn], experts_tie(model, known)[drawn]
        gaps = logits.amax(1) - logits.gather(1, torch.tensor(tokens)[:, None])[:, 0]
        assert gaps[~is_tied].max() <= CPU_TOLERANCE and is_tied.sum() <= 2
        for (index,) in is_tied.nonzero().tolist():
            result.outputs[0].logprobs[index] = None
    check(model, results)


def experts_tie(model, token_ids):
    """The positions at which float16 cannot tell the last expert chosen from the next.

    transformers' own float16 moves a router's logits this much. Only the last layer has experts,
    so another choice changes no other position.
    """
    if "num_experts_per_tok" not in (model / "config.json").read_text():
        return torch.zeros(len(token_ids), dtype=torch.bool)
    net = network(model, "AutoModelForCausalLM")
    routers = net(torch.tensor([token_ids]), output_router_logits=True).router_logits
    ranked = torch.stack(routers).topk(net.config.num_experts_per_tok + 1).values
    return (ranked[..., -2] - ranked[..., -1] < 0.01).any(0)


def test_recurrent_layers_run_plainly(become, tmp_path):
    become("A2")
    model = write(tmp_path, "qwen3_5_text")
    with start(model) as llm:
        assert {"delta_rule", "plan_states"} <= set(llm.llm_engine.info.plain_ops)
        results = run(llm)
    check(model, results)


@pytest.mark.parametrize("kind", ["dense", "moe"])
@pytest.mark.parametrize("family", CODES)
def test_each_family_generates_and_waits_only_to_read_tokens(become, models, family, kind):
    chip = become(family)
    with start(models[kind]) as llm:
        assert llm.llm_engine.info.device.endswith(f"({family})")
        chip.calls.clear()
        chip.waits.clear()
        results = run(llm)
        assert set(chip.waits) == {"an event"}
    check_greedy(models[kind], results)
    assert chip.calls["replay"] >= NUM_OUTPUTS
    assert chip.calls["npu_incre_flash_attention" if family == "310P" else FUSED]
    assert bool(chip.calls["npu_grouped_matmul"]) == (kind == "moe")


@pytest.mark.parametrize(("family", "dtype"), [("310P", "float16"), ("A2", "bfloat16")])
def test_a_bfloat16_checkpoint_with_sampling_and_preemption(become, tiny_llama, family, dtype):
    become(family)
    options = {"enforce_eager": True, "max_num_seqs": 4, "max_num_batched_tokens": 256}
    results = generate(tiny_llama, "ascend", "preemption", random_prompts(), **options)
    check(tiny_llama, results, "cpu" if dtype == "bfloat16" else None)
    with start(tiny_llama, "NONE", dtype="auto") as llm:
        assert llm.llm_engine.info.dtype == dtype


@pytest.mark.parametrize(
    ("family", "case"),
    [
        ("A2", "gemma2"),
        ("A2", "gemma3_text"),
        ("A3", "gpt2"),
        ("310P", "phi3"),
        ("A2", "gemma4_text with shared windows"),
        ("A3", "mimo_v2_flash"),
        ("310P", "muse_glimmer"),
        ("A2", "ministral3"),
    ],
)
@pytest.mark.usefixtures("gemma_in_float16")
def test_windows_caps_and_other_norms_in_graphs(become, tmp_path, family, case):
    become(family)
    with start(write(tmp_path, case)) as llm:
        check_greedy(tmp_path, run(llm))


@pytest.mark.parametrize(("family", "case"), [("310P", "gpt_oss"), ("A3", "laguna")])
def test_newer_mixtures_in_graphs(become, tmp_path, family, case):
    become(family)
    with start(write_untied(tmp_path, case)) as llm:
        results = run(llm)
    check(tmp_path, results, bfloat16_on="cpu")


@pytest.mark.parametrize("family", ["310P", "A2"])
@pytest.mark.usefixtures("gemma_in_float16")
def test_a_prompt_longer_than_the_cache_runs_as_its_windows_free_blocks(become, tmp_path, family):
    become(family)
    with start(write_gemma(tmp_path), **TIGHT) as llm:
        check_greedy(tmp_path, run(llm))


def test_a_chip_with_only_float16_refuses_gemma(become, tmp_path):
    become("310P")
    with pytest.raises(ConfigError, match=r"range of float16\. This chip has no other"):
        start(write_gemma(tmp_path), dtype="auto")


def test_graph_modes_give_the_eager_tokens_and_replay_what_they_should(become, tiny_llama):
    chip, layers = become("A2"), 2
    params = SamplingParams(
        seed=3, top_p=0.9, repetition_penalty=1.2, max_tokens=5, ignore_eos=True
    )
    prefill, decodes, pieces = 1, params.max_tokens - 1, layers + 1
    expected = {
        "NONE": 0,
        "PIECEWISE": (prefill + decodes) * pieces,
        "FULL_DECODE_ONLY": decodes,
        "FULL_AND_PIECEWISE": prefill * pieces + decodes,
        "FULL": prefill * pieces + decodes,
    }
    outputs = []
    for mode, replays in expected.items():
        with start(tiny_llama, mode) as llm:
            chip.calls.clear()
            chip.waits.clear()
            outputs.append(tokens_of(run(llm, params, [[5, 6, 7], [8], list(range(20))])))
            assert chip.calls["replay"] == replays, mode
            assert chip.waits == {"an event": prefill + decodes}, mode
    assert all(tokens == outputs[0] for tokens in outputs)


def test_a_prefix_shared_beyond_the_size_of_the_cache(become, tiny_llama):
    """The kernel refuses a batch that names more blocks than there are, so it runs in parts."""
    chip, shared = become("A2"), list(range(100, 196))
    with start(tiny_llama, "FULL_DECODE_ONLY", num_gpu_blocks_override=16) as llm:
        chip.calls.clear()
        results = run(llm, prompts=[[*shared, last] for last in range(4)])
        assert not llm.llm_engine.stats.num_preemptions
    assert chip.calls["replay"] < NUM_OUTPUTS // 2
    check_greedy(tiny_llama, results)


def test_sizes_past_the_streams_of_the_device_run_eagerly(become, monkeypatch, tiny_llama):
    chip = become("A2")
    monkeypatch.setattr(graphs, "_MAX_GRAPHS", 2)
    with start(tiny_llama) as llm:
        check_greedy(tiny_llama, run(llm, prompts=[[5, 6]]))
        assert not chip.calls["replay"]
        run(llm)
        assert chip.calls["replay"]


@pytest.mark.parametrize("family", ["310P", "A2"])
def test_lora(become, tmp_path, tiny_llama, family):
    become(family)
    path, merged = write_adapter(tmp_path, tiny_llama, 1)
    with start(tiny_llama, enable_lora=True) as llm:
        results = run(llm, lora_request=[LoRARequest("one", 1, path), None] * 2)
    check_greedy(merged, results[::2])
    check_greedy(tiny_llama, results[1::2])


@pytest.mark.parametrize("family", ["310P", "A2"])
def test_embeddings(become, tmp_path, family):
    become(family)
    write_modules(write_encoder(tmp_path, "bert"), "mean_tokens")
    with start(tmp_path, max_model_len=144) as llm:
        results = llm.embed(random_prompts(), use_tqdm=False)
    ours = torch.tensor([result.outputs.embedding for result in results])
    theirs = pooled(network(tmp_path), random_prompts(), "mean_tokens")
    assert torch.cosine_similarity(ours, theirs).min() > 0.9999


def test_a_model_run_through_transformers(become, tmp_path):
    become("A2")
    with start(write_tiny_model(tmp_path, "starcoder2")) as llm:
        results = run(llm, prompts=random_prompts()[1:2])
    check_greedy(tmp_path, results)


def test_the_cache_is_sized_from_the_device_and_all_is_given_back(become, monkeypatch, tiny_llama):
    chip = become("A2")
    gc.collect()
    before = chip.live_bytes
    monkeypatch.setattr(chip, "total_bytes", before + 2**30 + 2**25)
    with start(tiny_llama, num_gpu_blocks_override=None, gpu_memory_utilization=1.0) as llm:
        assert 2**24 < llm.llm_engine.info.kv_cache_bytes < 2**25
        run(llm, prompts=[[5]])
    assert chip.live_bytes == chip.reserved_bytes == before


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("310P", {"dtype": "bfloat16"}, "Choose from: float16"),
        ("310P", {"model_impl": "transformers"}, "does not support models run through"),
        ("310P", {"mode": "FULL"}, "ASCEND never allows"),
        ("A2", {"dtype": "float32"}, "Choose from: bfloat16, float16"),
        ("A2", {"quantization": "int8"}, "quantization int8 is not supported"),
        ("A2", {"kv_cache_dtype": "fp8"}, "kv_cache_dtype fp8 is not supported"),
        ("A2", {"deterministic": True}, "does not support deterministic"),
        ("A2", {"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}}, "specul"),
        ("A2", {"attention_backend": "TRITON_ATTN"}, "choose from: ASCEND"),
    ],
)
def test_what_is_lacking_is_refused_before_weights_load(
    become, tmp_path, tiny_llama, family, options, message
):
    become(family)
    (tmp_path / "config.json").symlink_to(tiny_llama / "config.json")
    with pytest.raises(ConfigError, match=message):
        start(tmp_path, **options)


def test_an_unknown_chip_stops_start_up_unless_a_family_is_named(become, monkeypatch, tiny_llama):
    monkeypatch.setattr(become("A3"), "code", 257)
    with pytest.raises(ConfigError, match=r"code 257, .* 250-256 \(A3\), 260 \(A5\)"):
        start(tiny_llama)
    monkeypatch.setenv("SOC_VERSION", "Ascend910_9364")
    with start(tiny_llama, "NONE") as llm:
        assert llm.llm_engine.info.device.endswith("(A3)")


def test_no_device(become, monkeypatch, tiny_llama):
    monkeypatch.setattr(become("A2"), "num_devices", 0)
    with pytest.raises(ConfigError, match="sees no NPU"):
        start(tiny_llama)


def test_doctor(become, capsys):
    become("A3")
    main(["doctor", "--check", "--platform", "ascend"])
    report = capsys.readouterr().out
    assert "(A3)" in report and "checks passed" in report
