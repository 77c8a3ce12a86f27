"""Changes each key of each family's config in turn. We follow transformers' logits, or refuse."""

import contextlib
import copy
import json
import logging

import pytest
import torch
from safetensors.torch import load_file, save_file

from paceline import LLM, SamplingParams
from paceline.config import PoolerConfig
from paceline.exceptions import ModelLoadError
from paceline.models.families import FAMILIES
from tests.models.test_families import CASES
from tests.support.models import tiny_config, with_random_weights, write_tiny_model

TOLERANCE = 1e-3  # both sides are float32
PROMPT = [(7 * at * at + 3) % 40 + 3 for at in range(30)]
SIZES = {"vocab_size": 48, "hidden_size": 48, "intermediate_size": 40, "num_hidden_layers": 2}
ENCODERS = ("bert", "roberta", "xlm-roberta")
# These take long, and share most of their keys with a text model that is tested every day.
AROUND_A_TEXT_MODEL = ("gemma4", "gemma4_unified", "gemma4_unified_text", "kimi_k25", "mistral3")
AROUND_A_TEXT_MODEL += ("idefics3", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe")
LARGE = (
    "bailing_hybrid",
    "deepseek_v4",
    "glm5_next",
    "kimi_linear",
    "qwen4_moe_text",
    "qwen4_text",
)
# transformers cannot write the first two, and the rest differ from another type only in name.
LEFT_OUT = ("step3p5", "kimi_k2", "qwen4", "qwen4_moe", "qwen4_exp", "qwen4_exp_text")
ABSENT = object()

# Keys that any config may be given, whether or not its family declares them.
STRAY = {
    "is_causal": False,
    "sliding_window": 5,
    "use_sliding_window": True,
    "layer_types": ["full_attention", "sliding_attention"],
    "partial_rotary_factor": 0.5,
    "rope_theta": 300.0,
    "attention_bias": True,
    "mlp_bias": True,
    "head_dim": 16,
    "hidden_act": "gelu_pytorch_tanh",
    "attn_logit_softcapping": 0.5,
    "final_logit_softcapping": 0.5,
}
# Values for keys whose own value does not suggest another.
OTHERS = STRAY | {
    "num_attention_heads": 2,
    "n_head": 2,
    "num_key_value_heads": 1,
    "max_window_layers": 0,
    "hidden_activation": "silu",
    "activation_function": "gelu",
    "clip_qkv": 0.5,
    "n_inner": 24,
    "mlp_only_layers": [1],
    "no_rope_layers": [0, 1],
    "position_embedding_type": "nope",
    "use_bidirectional_attention": True,
    "rms_norm_eps": 0.5,
    "layer_norm_epsilon": 0.5,
    "layer_norm_eps": 0.5,
    "rope_parameters": {"rope_type": "linear", "factor": 3.0, "rope_theta": 50.0},
}
# These name the model or its files, or matter only to a tokenizer.
NOT_SETTINGS = ("model_type", "architectures", "transformers_version", "dtype", "bos_", "eos_")
LARGE_BY_DEFAULT = ("_size", "_hidden_layers", "n_embd", "n_layer", "_config", "_size_base")


def other_values(key, value):
    """The key is left out too, so that defaults are compared."""
    if isinstance(value, bool):
        yield not value
    elif isinstance(value, dict) and "full_attention" in value:
        yield from (value | {kind: OTHERS[key]} for kind in value)
    elif key in OTHERS and OTHERS[key] != value:
        yield OTHERS[key]
    elif isinstance(value, int | float):
        yield value * 2 or value + 1
    if value is not ABSENT and not key.endswith(LARGE_BY_DEFAULT):
        yield ABSENT


def changed_configs(fields):
    """Each key of a config and of its text tower, with other values."""
    for path in ([], ["text_config"]) if "text_config" in fields else ([],):
        section = fields[path[0]] if path else fields
        is_tower = bool(path) or "text_config" not in fields
        for key in dict.fromkeys([*section, *(STRAY if is_tower else ())]):
            if any(part in key for part in NOT_SETTINGS):
                continue
            for value in other_values(key, section.get(key, ABSENT)):
                changed = copy.deepcopy(fields)
                target = changed[path[0]] if path else changed
                target.pop(key) if value is ABSENT else target.update({key: value})
                yield f"{'.'.join([*path, key])}: {'absent' if value is ABSENT else value}", changed


@torch.no_grad()
def their_result(folder, fields):
    """Writes the model too. None if transformers cannot run this config."""
    from transformers import AutoConfig, AutoModel

    (folder / "config.json").write_text(json.dumps(fields))
    kind = AutoModel if fields["model_type"] in ENCODERS else None
    try:
        config = AutoConfig.from_pretrained(folder)
        model = with_random_weights(config, kind, attn_implementation="eager", dtype=torch.float32)
        [values] = model.eval()(torch.tensor([PROMPT]), use_cache=False)[0]
    except Exception:
        return None
    tensors = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    save_file(tensors, folder / "model.safetensors")
    return values.mean(0) if kind else logprobs_of(values)


def logprobs_of(logits):
    return logits.log_softmax(-1)[range(len(PROMPT) - 1), PROMPT[1:]]


def our_result(folder, family):
    """The prompt's logprobs, or the mean of an encoder's states."""
    options = {"platform": "reference", "dtype": "float32", "model_impl": "paceline"}
    options |= {"max_model_len": 32, "max_num_seqs": 1, "num_gpu_blocks_override": 8}
    if family in ENCODERS:
        options["pooler_config"] = PoolerConfig(pooling_type="MEAN", use_activation=False)
    prompt = {"prompt_token_ids": PROMPT}
    with LLM(str(folder), skip_tokenizer_init=True, **options) as llm:
        if family in ENCODERS:
            return torch.tensor(llm.embed(prompt, use_tqdm=False)[0].outputs.embedding)
        params = SamplingParams(max_tokens=1, prompt_logprobs=0)
        [result] = llm.generate(prompt, params, use_tqdm=False)
    pairs = zip(result.prompt_logprobs[1:], PROMPT[1:], strict=True)
    return torch.tensor([entry[token].logprob for entry, token in pairs])


def base_fields(family):
    case = next((case for case in CASES if case.split()[0] == family), None)
    settings = CASES.get(case, {}) | SIZES
    settings |= {"head_dim": 8} if "head_dim" in settings or family == "qwen3" else {}
    settings |= {"sliding_window": 9} if "sliding_window" in settings else {}
    if family == "qwen2_5_vl":  # its axes must share out a head's pairs
        settings["rope_parameters"] = {"rope_type": "default", "mrope_section": [2, 1, 1]}
    return json.loads(tiny_config(family, **settings).to_json_string())


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(name, marks=[pytest.mark.slow] * (name in AROUND_A_TEXT_MODEL + LARGE))
        for name in (*FAMILIES, *ENCODERS)
        if name not in (*LEFT_OUT, "whisper")  # which runs only with audio
    ],
)
def test_each_key_is_followed_or_refused(tmp_path, family, caplog):
    caplog.set_level(logging.ERROR, "paceline")
    fields = base_fields(family)
    usual = their_result(tmp_path, fields)
    torch.testing.assert_close(our_result(tmp_path, family), usual, atol=TOLERANCE, rtol=0)
    wrong, followed = [], 0
    for change, changed in changed_configs(fields):
        if (theirs := their_result(tmp_path, changed)) is not None:
            with contextlib.suppress(ModelLoadError):
                if not (error := (our_result(tmp_path, family) - theirs).abs().max()) < TOLERANCE:
                    wrong.append(f"{change} is off by {error:.3f}")
                followed += not theirs.equal(usual)
    assert not wrong
    assert followed >= 5  # refusing everything would not do


@pytest.mark.parametrize("head", ["different", "equal", "absent", "the only one"])
def test_a_tied_config_uses_the_head_that_is_stored(tmp_path, head):
    from transformers import AutoModelForCausalLM

    write_tiny_model(tmp_path, "llama", dtype=torch.float32, tie_word_embeddings=True, **SIZES)
    tensors = load_file(tmp_path / "model.safetensors")
    embedding = tensors["model.embed_tokens.weight"]
    if head != "absent":
        tensors["lm_head.weight"] = embedding.flip(0) if head == "different" else embedding.clone()
    if head == "the only one":
        del tensors["model.embed_tokens.weight"]
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(tmp_path)(torch.tensor([PROMPT])).logits[0]
    theirs = logprobs_of(logits)
    torch.testing.assert_close(our_result(tmp_path, "llama"), theirs, atol=TOLERANCE, rtol=0)
