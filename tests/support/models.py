"""Checkpoints for tests, written by transformers, and its logits for them."""

import functools

import torch

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"

_COMMON = {
    "vocab_size": 1003,
    "hidden_size": 192,
    "intermediate_size": 328,
    "num_hidden_layers": 2,
    "max_position_embeddings": 512,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_FAMILIES = {
    "llama": {
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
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
        "num_key_value_heads": 2,
        "head_dim": 128,
        "tie_word_embeddings": True,
    },
}


def write_tiny_model(folder, family, *, dtype=torch.bfloat16, max_shard_size="10GB", **overrides):
    """Weights are large enough that attention is sharp and every norm and bias matters."""
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(family, **{**_COMMON, **_FAMILIES[family], **overrides})
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for name, tensor in model.named_parameters():
            if "norm" in name:
                tensor.uniform_(0.7, 1.5)
            else:
                tensor.normal_(0, 1.2 * tensor.shape[-1] ** -0.5)
    model.to(dtype).save_pretrained(folder, max_shard_size=max_shard_size)
    return folder


@torch.no_grad()
def logits_of(model, token_ids, dtype=torch.float32, device="cpu"):
    network = _network(model, dtype, device)
    return network(torch.tensor([token_ids], device=device)).logits[0].float().cpu()


@functools.lru_cache(2)
def _network(model, dtype, device):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(model, dtype=dtype).to(device)
