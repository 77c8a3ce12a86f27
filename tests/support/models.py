"""Checkpoints for tests, written by transformers, and its logits for them."""

import copy
import functools

import torch

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"

_COMMON = {
    "vocab_size": 1003,
    "hidden_size": 192,
    "intermediate_size": 328,
    "num_hidden_layers": 2,
    "max_position_embeddings": 512,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_FAMILIES = {
    "llama": {
        "rope_parameters": {
            "rope_type": "llama3",
            "rope_theta": 5000.0,
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 64,
        },
    },
    "qwen3": {
        "num_attention_heads": 4,
        "head_dim": 128,
        "tie_word_embeddings": True,
    },
}
# These add 1 to their norms' weights.
_GAINS_FROM_ONE = ("gemma2", "gemma3", "muse_glimmer", "qwen3_5", "qwen3_next", "qwen4", "step3")
_LISTED_AS_MULTIMODAL = ("mistral4",)  # by transformers, though they are text models
_SAVE_OPTIONS = ("max_shard_size", "save_original_format")
_VISION = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
}

# What a multimodal config has beside its text_config.
_QWEN_VISION = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 1}
_QWEN_VISION |= {"out_hidden_size": 16, "num_position_embeddings": 4, "patch_size": 2}
_TOWERS = {
    "idefics3": {"vision_config": _VISION | {"image_size": 4, "patch_size": 2}},
    "qwen2_5_vl": {"vision_config": _QWEN_VISION},
    "qwen3_vl": {"vision_config": _QWEN_VISION | {"deepstack_visual_indexes": []}},
    "qwen3_vl_moe": {"vision_config": _QWEN_VISION | {"deepstack_visual_indexes": []}},
    **{name: {"vision_config": _QWEN_VISION} for name in ("qwen4", "qwen4_exp", "qwen4_moe")},
    "glm5_next": {"vision_config": _QWEN_VISION | {"projection_intermediate_size": 16}},
    "gemma4": {"vision_config": _VISION | {"num_key_value_heads": 1, "position_embedding_size": 4}},
    "gemma4_unified": {
        "vision_config": {
            "patch_size": 2,
            "mm_embed_dim": 16,
            "output_proj_dims": 16,
            "mm_posemb_size": 4,
        }
    },
    "kimi_k25": {
        "vision_config": _VISION | {"patch_size": 2, "pos_emb_height": 2, "pos_emb_width": 2},
        "projection_hidden_size": 16,
        "tie_word_embeddings": False,
    },
    "mistral3": {
        "vision_config": _VISION | {"model_type": "pixtral", "head_dim": 16, "patch_size": 2},
        "image_token_index": 1002,
    },
    "muse_glimmer": {
        "vision_config": _VISION | {"patch_size": 2, "pos_emb_height": 2, "pos_emb_width": 2},
        "out_hidden_size": 64,
        "projector_hidden_size": 16,
    },
    "step3p7": {"vision_config": _VISION | {"image_size": 28, "max_position_embeddings": 4}},
}


def write_tiny_model(folder, family, *, dtype=torch.bfloat16, **overrides):
    saving = {name: overrides.pop(name) for name in _SAVE_OPTIONS if name in overrides}
    model = with_random_weights(tiny_config(family, **overrides))
    model.to(dtype).save_pretrained(folder, **saving)
    return folder


def tiny_config(family, **overrides):
    from transformers import AutoConfig

    fields = copy.deepcopy(_COMMON | _FAMILIES.get(family, {}) | overrides)
    if family == "gpt2":
        del fields["num_key_value_heads"], fields["intermediate_size"]
    if family == "gemma3":
        fields = {"text_config": fields, "vision_config": _VISION}
    if family in ("qwen3_5", "qwen3_5_moe"):
        vision = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 1}
        vision |= {"out_hidden_size": 16, "num_position_embeddings": 4}
        fields = {"text_config": fields, "vision_config": vision}
    if family in _TOWERS:
        text = {"model_type": fields.pop("text_model_type")} if family == "mistral3" else {}
        fields = {"text_config": fields | text, **copy.deepcopy(_TOWERS[family])}
    return AutoConfig.for_model(family, **fields)


@torch.no_grad()
def with_random_weights(config, kind=None, **options):
    """Weights are large enough that attention is sharp and every norm and bias matters."""
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    torch.manual_seed(0)
    if hasattr(config, "vision_config") or config.model_type in _LISTED_AS_MULTIMODAL:
        kind = kind or AutoModelForImageTextToText
    model = (kind or AutoModelForCausalLM).from_config(config, **options)
    for name, tensor in model.named_parameters():
        if tensor.ndim == 1 and name.endswith("weight"):
            tensor.uniform_(0.7, 1.5).sub_(float(config.model_type.startswith(_GAINS_FROM_ONE)))
            if config.model_type.startswith("gemma4") and "k_norm" in name:
                tensor.mul_(0.15)  # its scores are not scaled, so its keys' gains are small
        elif name.endswith(("router.scale", "per_expert_scale")):
            tensor.uniform_(0.5, 1.5).mul_(10 if name.endswith(".scale") else 1)
        elif name.endswith("A_log"):  # some heads forget at once, and some remember a whole prompt
            tensor.uniform_(-5, 1)
        else:
            tensor.normal_(0, 1.2 * tensor.shape[-1] ** -0.5)
    for name, tensor in model.named_buffers():
        if name.endswith(("e_score_correction_bias", "expert_bias")):
            tensor.normal_(0, 0.2)
        elif name.endswith("layer_scalar"):
            tensor.uniform_(0.4, 0.9)
        elif name.endswith("tid2eid"):
            shuffled = torch.rand(len(tensor), config.n_routed_experts).argsort()
            tensor.copy_(shuffled[:, : tensor.shape[1]])
    return model


def logits_of(model, token_ids, dtype=torch.float32, device="cpu", inputs=None):
    """`inputs` is a type of one byte, to which each projection but the head rounds its inputs."""
    return _logits(model, tuple(token_ids), dtype, device, inputs).clone()


@functools.lru_cache(8)  # most scenarios write the same tokens
@torch.no_grad()
def _logits(model, token_ids, dtype, device, rounded_to):
    network = _network(model, dtype, device, rounded_to)
    inputs = torch.tensor([token_ids], device=device)
    return network(inputs, use_cache=False).logits[0].float().cpu()


@functools.lru_cache(2)
def _network(model, dtype, device, rounded_to=None):
    options = {"dtype": dtype, "attn_implementation": "eager"}  # others drop Gemma's softcap
    network = load_in_transformers(model, **options).to(device)
    for name, module in network.named_modules() if rounded_to else ():
        if isinstance(module, torch.nn.Linear) and name != "lm_head":
            module.register_forward_pre_hook(lambda _, args: _rounded(args[0], rounded_to))
    return network


def _rounded(x, kind):
    steps = x.float().abs().amax(-1, keepdim=True).clamp(min=1e-30)
    steps /= 448 if kind.is_floating_point else 127
    levels = (x / steps).to(kind).float() if kind.is_floating_point else (x / steps).round()
    return (levels * steps).to(x.dtype)


def load_in_transformers(model, **options):
    """Some multimodal types have no class of their own for text."""
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    is_multimodal = AutoConfig.from_pretrained(model).model_type in (
        *_TOWERS,
        *_LISTED_AS_MULTIMODAL,
    )
    kind = AutoModelForImageTextToText if is_multimodal else AutoModelForCausalLM
    return kind.from_pretrained(model, **options)
