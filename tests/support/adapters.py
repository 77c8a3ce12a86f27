"""LoRA adapters for tests, written by `peft`."""

import pytest
import torch

from tests.support.models import load_in_transformers


def write_adapter(folder, model, seed, safe_serialization=True, **settings):
    """Returns the adapter's folder, and that of the float32 model that `peft` merges it into."""
    peft = pytest.importorskip("peft")
    base = load_in_transformers(model, dtype=torch.float32)
    settings = {"target_modules": "all-linear", "r": 8, "lora_alpha": 12} | settings
    is_transposed = base.config.model_type == "gpt2"
    torch.manual_seed(seed)
    network = peft.get_peft_model(base, peft.LoraConfig(fan_in_fan_out=is_transposed, **settings))
    with torch.no_grad():
        for name, tensor in network.named_parameters():
            if "lora_B" in name:  # zeros until trained
                tensor.normal_(0, 0.08)
    network.save_pretrained(
        folder / "adapter", safe_serialization=safe_serialization, save_embedding_layers=False
    )
    network.merge_and_unload().save_pretrained(folder / "merged")
    return folder / "adapter", folder / "merged"
