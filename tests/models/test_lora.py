"""LoRA adapters against `peft`, several in a batch beside the base model."""

import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from paceline import LLM, SamplingParams
from paceline.exceptions import ValidationError
from paceline.lora.request import LoRARequest
from tests.models.test_families import write
from tests.support.adapters import write_adapter
from tests.support.models import write_tiny_model
from tests.support.parity import (
    FAST_PLATFORMS,
    NUM_OUTPUTS,
    SCENARIOS,
    check,
    has_routers,
    random_prompts,
    rounds_to_bytes,
)

OPTIONS = {"block_size": 16, "max_model_len": 176, "num_gpu_blocks_override": 64}
OPTIONS |= {"skip_tokenizer_init": True, "enable_lora": True, "max_loras": 2}
GREEDY = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True, logprobs=0)
PROMPT = list(range(3, 43))
WEIGHTS = "adapter_model.safetensors"
Q = "base_model.model.model.layers.0.self_attn.q_proj"
SETTINGS = {
    "all": {"r": 16, "lora_alpha": 24},
    "patterns": {
        "r": 4,
        "lora_alpha": 3,
        "use_rslora": True,
        "rank_pattern": {"v_proj": 7, r"1\.mlp\..*": 2},
        "alpha_pattern": {"o_proj": 5},
    },
    "few": {"r": 8, "target_modules": ["k_proj", "up_proj"], "safe_serialization": False},
}


@pytest.fixture(scope="module")
def adapters(tiny_llama, tmp_path_factory):
    """Each request, and the folder of the model that `peft` makes with it."""
    made = {}
    for number, (name, settings) in enumerate(SETTINGS.items(), 1):
        path, merged = write_adapter(tmp_path_factory.mktemp(name), tiny_llama, number, **settings)
        made[LoRARequest(name, number, path)] = merged
    return made


@pytest.fixture(scope="module")
def llm(tiny_llama):
    with LLM(tiny_llama, platform="cpu", **OPTIONS | {"max_loras": 1}) as llm:
        yield llm


def check_batch(
    model, adapters, platform, scenario="long chunks", reference=None, inputs=None, **options
):
    is_narrow = platform == "cuda" and not has_routers(model)  # rounding can tip a router
    if platform == "cuda" and not is_narrow:
        options["dtype"] = "float32"
    models = {None: reference or model, **adapters}
    pairs = [(prompt, lora) for prompt in random_prompts()[1:] for lora in models]
    prompts, loras = map(list, zip(*pairs, strict=True))
    params = SamplingParams(
        seed=1,
        max_tokens=NUM_OUTPUTS,
        ignore_eos=True,
        logprobs=5,
        prompt_logprobs=5 if scenario == "plain" else None,
    )
    with LLM(model, platform=platform, **OPTIONS | SCENARIOS[scenario] | options) as llm:
        results = llm.generate(prompts, params, lora_request=loras, use_tqdm=False)
        assert bool(llm.llm_engine.stats.num_preemptions) == ("preemption" in scenario)
    for lora, folder in models.items():
        own = [result for result in results if result.lora_request is lora]
        check(folder, own, "cuda" if is_narrow else None, inputs=inputs)


@pytest.mark.parametrize("scenario", ["plain", "long chunks", "preemption with a prefix cache"])
@pytest.mark.parametrize("platform", FAST_PLATFORMS)
def test_more_adapters_than_slots(tiny_llama, adapters, platform, scenario):
    check_batch(tiny_llama, adapters, platform, scenario)


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        ("phi3", "all-linear"),
        ("gpt2", "all-linear"),
        ("gemma2", "all-linear"),
        ("olmoe", ["q_proj", "o_proj"]),
    ],
)
@pytest.mark.parametrize("platform", FAST_PLATFORMS)
def test_other_families(tmp_path, platform, family, targets):
    fields = {"olmoe": {"num_experts": 4, "num_experts_per_tok": 4}, "gemma2": {"head_dim": 64}}
    model = write_tiny_model(tmp_path / "base", family, **fields.get(family, {}))
    path, merged = write_adapter(tmp_path, model, 1, target_modules=targets)
    check_batch(model, {LoRARequest("a", 1, path): merged}, platform)


@pytest.mark.parametrize("case", ["hy_v3", "laguna"])
@pytest.mark.parametrize("platform", FAST_PLATFORMS)
def test_shared_experts(tmp_path, platform, case):
    model, targets = write(tmp_path / "base", case), r".*\.(shared_experts?|self_attn)\.\w+_proj"
    path, merged = write_adapter(tmp_path, model, 1, target_modules=targets)
    assert any("shared_expert" in name for name in load_file(path / WEIGHTS))
    check_batch(model, {LoRARequest("a", 1, path): merged}, platform)


def test_modules_under_the_names_that_published_code_gives_them(tmp_path):
    """Ling's own code has `attention.dense` where transformers has `self_attn.o_proj`."""
    model = write(tmp_path / "base", "bailing_hybrid")
    path, merged = write_adapter(tmp_path, model, 1, target_modules=["o_proj"])
    tensors = load_file(path / WEIGHTS)
    published = {n.replace("self_attn.o_proj", "attention.dense"): t for n, t in tensors.items()}
    assert not published.keys() & tensors.keys()
    save_file(published, path / WEIGHTS)
    check_batch(model, {LoRARequest("a", 1, path): merged}, "cpu")


@pytest.mark.parametrize("platform", FAST_PLATFORMS)
def test_a_quantized_base(tmp_path, platform):
    """Its weights are ones that fp8 holds exactly, so the reference is the same model."""
    model = write_tiny_model(tmp_path / "base", "llama", intermediate_size=320)
    tensors = load_file(model / "model.safetensors")
    stored = shutil.copytree(model, tmp_path / "fp8")
    narrow = {n: (t * 64).to(torch.float8_e4m3fn) for n, t in tensors.items() if "_proj" in n}
    scales = {f"{name}_scale": torch.tensor(1 / 64) for name in narrow}
    save_file(tensors | narrow | scales, stored / "model.safetensors")
    widened = {name: tensor.bfloat16() / 64 for name, tensor in narrow.items()}
    save_file(tensors | widened, tmp_path / "wide", {"format": "pt"})
    (tmp_path / "wide").replace(model / "model.safetensors")
    path, merged = write_adapter(tmp_path, model, 1)
    overrides = {"quantization_config": {"quant_method": "fp8", "activation_scheme": "dynamic"}}
    loras = {LoRARequest("a", 1, path): merged}
    inputs = torch.float8_e4m3fn if rounds_to_bytes(platform) else None
    check_batch(stored, loras, platform, reference=model, inputs=inputs, hf_overrides=overrides)


def run(llm, lora):
    [result] = llm.generate(PROMPT, GREEDY, lora_request=lora, use_tqdm=False)
    return result.num_cached_tokens, round(result.outputs[0].cumulative_logprob, 3)


def test_prefixes_are_never_shared(llm, adapters, tmp_path):
    first, second, _ = adapters
    reused = LoRARequest("mine", 1, shutil.copytree(first.path, tmp_path / "mine"))
    llm.reset_prefix_cache()
    cold = [run(llm, lora) for lora in (None, first, second, reused)]
    assert [cached for cached, _ in cold] == [0] * 4
    assert [run(llm, lora) for lora in (None, first, second, reused)] == [(32, s) for _, s in cold]
    shutil.copytree(second.path, reused.path, dirs_exist_ok=True)
    assert run(llm, reused) == cold[2] != cold[3]


def test_a_busy_adapter_starves_no_other(llm, adapters):
    engine, (busy, other, _) = llm.llm_engine, adapters
    engine.add_request("first", PROMPT, GREEDY, lora_request=busy)
    engine.add_request("other", PROMPT, GREEDY, lora_request=other)
    engine.add_request("base", PROMPT, GREEDY)
    finished = []
    for step in range(30):
        engine.add_request(f"more {step}", PROMPT, GREEDY, lora_request=busy)
        finished += [output.request_id for output in engine.step() if output.finished]
    engine.abort_request(f"more {step}" for step in range(30))
    assert finished[:5] == ["first", "base", "more 0", "other", "more 1"]


def test_files_that_change_under_a_waiting_request_fail_it_alone(llm, adapters, tmp_path):
    engine, (first, second, _) = llm.llm_engine, adapters
    doomed = LoRARequest("doomed", 9, shutil.copytree(first.path, tmp_path / "doomed"))
    engine.add_request("doomed", PROMPT, GREEDY, lora_request=doomed)
    fresh = LoRARequest("pushes it out of host memory", 10, second.path)
    engine.add_request("fine", PROMPT, GREEDY, lora_request=fresh)
    shutil.copytree(second.path, doomed.path, dirs_exist_ok=True)
    ends = {}
    while engine.has_unfinished_requests():
        ends |= {output.request_id: output.outputs[0] for output in engine.step()}
    assert ends["fine"].finish_reason == "length"
    assert "have changed" in ends["doomed"].stop_reason


@pytest.mark.parametrize("is_replaced", [False, True])
def test_an_adapter_that_is_read_again_is_known_by_its_content(
    llm, adapters, tmp_path, is_replaced
):
    engine, (first, second, _) = llm.llm_engine, adapters
    mine = LoRARequest("mine", 9, shutil.copytree(first.path, tmp_path / "mine"))
    _, expected = run(llm, mine)
    engine.add_request("kept", PROMPT, GREEDY, lora_request=mine)
    while not engine.step():
        pass
    llm.sleep(mode="keep")
    if is_replaced:
        shutil.copytree(second.path, mine.path, dirs_exist_ok=True)
    weights = tmp_path / "mine" / WEIGHTS
    weights.chmod(0o400)
    weights.touch()
    os.link(weights, tmp_path / "link")
    llm.wake_up()
    while engine.has_unfinished_requests():
        outputs = engine.step()
    [end] = outputs[0].outputs
    if is_replaced:
        assert end.finish_reason == "error" and "have changed" in end.stop_reason
    else:
        assert (end.finish_reason, round(end.cumulative_logprob, 3)) == ("length", expected)


@pytest.mark.parametrize(
    ("config", "tensors", "message"),
    [
        ({"use_dora": True}, {}, "use_dora.*DoRA"),
        ({"bias": "all"}, {}, "bias is 'all'"),
        ({"modules_to_save": ["lm_head"]}, {}, "modules_to_save"),
        ({"init_lora_weights": "pissa"}, {}, "init_lora_weights"),
        ({"peft_type": "IA3"}, {}, "peft_type"),
        ({"r": 32}, {}, "max_lora_rank is 16"),
        ({"r": 8}, {}, r"lora_A.weight in .*safetensors is F32 \[16,"),
        ({"lora_alpha": "8"}, {}, "lora_alpha"),
        ({"rank_pattern": {"(": 1}}, {}, "rank_pattern"),
        ({}, {f"{Q}.lora_B.weight": None}, "q_proj.lora_B.weight is missing"),
        ({}, {f"{Q}.lora_B.weight": torch.full((192, 16), torch.nan)}, "q_proj.* not finite"),
        ({}, {"base_model.model.lm_head.lora_A.weight": torch.ones(16, 192)}, "lm_head.lora_A"),
        ({}, b"\0" * 100, "adapter_model.safetensors is truncated"),
        (None, {}, "has no adapter_config.json"),
    ],
)
def test_bad_adapters_are_refused_by_name(llm, adapters, tmp_path, config, tensors, message):
    good = next(iter(adapters))
    before = run(llm, good)[1]
    folder = shutil.copytree(good.path, tmp_path / "bad")
    path = folder / "adapter_config.json"
    if config is None:
        path.unlink()
    else:
        path.write_text(json.dumps(json.loads(path.read_text()) | config))
    if isinstance(tensors, bytes):
        (folder / WEIGHTS).write_bytes(tensors)
    else:
        changed = load_file(f"{good.path}/{WEIGHTS}") | tensors
        save_file({name: t for name, t in changed.items() if t is not None}, folder / WEIGHTS)
    with pytest.raises(ValidationError, match=message):
        run(llm, LoRARequest("bad", 1, folder))
    assert run(llm, good)[1] == before


def test_adapters_need_enable_lora(tiny_llama, adapters):
    with (
        LLM(tiny_llama, platform="cpu", **OPTIONS | {"enable_lora": False}) as llm,
        pytest.raises(ValidationError, match="enable_lora"),
    ):
        run(llm, next(iter(adapters)))
