"""The families that run on paceline's own kernels, by their config's `model_type`."""

from collections.abc import Callable
from typing import NamedTuple

from paceline.config import ModelConfig
from paceline.models.families import gemma, gpt2, granite, mistral, olmoe, phi3, qwen, smollm3
from paceline.models.layout import Layout, common_layout


class Family(NamedTuple):
    architecture: str
    read_layout: Callable[[ModelConfig], Layout]


FAMILIES = {
    "gemma2": Family("Gemma2ForCausalLM", gemma.gemma2),
    "gemma3": Family("Gemma3ForConditionalGeneration", gemma.gemma3_multimodal),
    "gemma3_text": Family("Gemma3ForCausalLM", gemma.gemma3),
    "gpt2": Family("GPT2LMHeadModel", gpt2.gpt2),
    "granite": Family("GraniteForCausalLM", granite.granite),
    "granitemoe": Family("GraniteMoeForCausalLM", granite.granite_moe),
    "llama": Family("LlamaForCausalLM", common_layout),
    "ministral": Family("MinistralForCausalLM", mistral.mistral),
    "mistral": Family("MistralForCausalLM", mistral.mistral),
    "mixtral": Family("MixtralForCausalLM", mistral.mixtral),
    "olmoe": Family("OlmoeForCausalLM", olmoe.olmoe),
    "phi3": Family("Phi3ForCausalLM", phi3.phi3),
    "qwen2": Family("Qwen2ForCausalLM", qwen.qwen2),
    "qwen3": Family("Qwen3ForCausalLM", qwen.qwen3),
    "qwen3_moe": Family("Qwen3MoeForCausalLM", qwen.qwen3_moe),
    "smollm3": Family("SmolLM3ForCausalLM", smollm3.smollm3),
}
