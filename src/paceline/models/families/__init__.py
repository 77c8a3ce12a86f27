"""The families that run on paceline's own kernels, by their config's `model_type`."""

from collections.abc import Callable
from typing import NamedTuple

from paceline.models.decoder import Decoder
from paceline.models.families import (
    gemma,
    gpt2,
    granite,
    llama,
    mistral,
    olmoe,
    phi3,
    qwen,
    smollm3,
)
from paceline.models.layers import Scope


class Family(NamedTuple):
    architecture: str
    declare: Callable[[Scope], Decoder]  # reads the config, and no weights


FAMILIES = {
    "gemma2": Family("Gemma2ForCausalLM", gemma.gemma2),
    "gemma3": Family("Gemma3ForConditionalGeneration", gemma.gemma3_multimodal),
    "gemma3_text": Family("Gemma3ForCausalLM", gemma.gemma3),
    "gpt2": Family("GPT2LMHeadModel", gpt2.gpt2),
    "granite": Family("GraniteForCausalLM", granite.granite),
    "granitemoe": Family("GraniteMoeForCausalLM", granite.granite_moe),
    "granitemoehybrid": Family("GraniteMoeHybridForCausalLM", granite.granite_4),
    "llama": Family("LlamaForCausalLM", llama.llama),
    "ministral": Family("MinistralForCausalLM", mistral.mistral),
    "mistral": Family("MistralForCausalLM", mistral.mistral),
    "mixtral": Family("MixtralForCausalLM", mistral.mixtral),
    "olmoe": Family("OlmoeForCausalLM", olmoe.olmoe),
    "phi3": Family("Phi3ForCausalLM", phi3.phi3),
    "qwen2": Family("Qwen2ForCausalLM", qwen.qwen2),
    "qwen2_moe": Family("Qwen2MoeForCausalLM", qwen.qwen2_moe),
    "qwen3": Family("Qwen3ForCausalLM", qwen.qwen3),
    "qwen3_moe": Family("Qwen3MoeForCausalLM", qwen.qwen3_moe),
    "smollm3": Family("SmolLM3ForCausalLM", smollm3.smollm3),
}
