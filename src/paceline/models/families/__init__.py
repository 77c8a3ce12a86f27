"""The families that run on paceline's own kernels, by their config's `model_type`."""

from collections.abc import Callable
from typing import NamedTuple

from paceline.models.decoder import Decoder
from paceline.models.families import (
    deepseek,
    deepseek_v4,
    gemma,
    gemma4,
    glm,
    gpt2,
    gpt_oss,
    granite,
    hunyuan,
    idefics,
    kimi,
    laguna,
    lfm2,
    llama,
    mimo,
    minimax,
    mistral,
    muse,
    nemotron,
    olmoe,
    phi3,
    qwen,
    qwen3_5,
    qwen4,
    smollm3,
    step,
    whisper,
)
from paceline.models.layers import Scope
from paceline.models.towers.base import Tower
from paceline.models.towers.gemma4 import Gemma4Tower, Gemma4UnifiedTower
from paceline.models.towers.pixtral import PixtralTower
from paceline.models.towers.qwen import Qwen3Tower, Qwen25Tower
from paceline.models.towers.siglip import Gemma3Tower, Idefics3Tower


class Family(NamedTuple):
    architecture: str
    declare: Callable[[Scope], Decoder]  # reads the config, and no weights
    tower: Callable[[Scope, Decoder], Tower] | None = None  # likewise, for its images
    alias: str | None = None  # the architecture's name in published configs, if that differs

    @property
    def architectures(self) -> set[str]:
        return {self.architecture, self.alias or self.architecture}


FAMILIES = {
    "bailing_hybrid": Family(
        "BailingHybridForCausalLM", kimi.bailing_hybrid, alias="BailingMoeV3ForCausalLM"
    ),
    "deepseek_v2": Family("DeepseekV2ForCausalLM", deepseek.deepseek_v2),
    "deepseek_v3": Family("DeepseekV3ForCausalLM", deepseek.deepseek_v3),
    "deepseek_v32": Family("DeepseekV32ForCausalLM", deepseek.deepseek_v32),
    "deepseek_v4": Family("DeepseekV4ForCausalLM", deepseek_v4.deepseek_v4),
    "gemma2": Family("Gemma2ForCausalLM", gemma.gemma2),
    "gemma3": Family("Gemma3ForConditionalGeneration", gemma.gemma3_multimodal, Gemma3Tower),
    "gemma3_text": Family("Gemma3ForCausalLM", gemma.gemma3),
    "gemma4": Family("Gemma4ForConditionalGeneration", gemma4.gemma4, Gemma4Tower),
    "gemma4_text": Family("Gemma4ForCausalLM", gemma4.gemma4),
    "gemma4_unified": Family(
        "Gemma4UnifiedForConditionalGeneration", gemma4.gemma4_unified, Gemma4UnifiedTower
    ),
    "gemma4_unified_text": Family("Gemma4UnifiedForCausalLM", gemma4.gemma4_unified),
    "glm4_moe": Family("Glm4MoeForCausalLM", glm.glm4_moe),
    "glm4_moe_lite": Family("Glm4MoeLiteForCausalLM", deepseek.glm4_moe_lite),
    "glm5_next": Family(
        "Glm5NextForConditionalGeneration", kimi.glm5_next, alias="Glm5NextForCausalLM"
    ),
    "glm_moe_dsa": Family("GlmMoeDsaForCausalLM", deepseek.glm_moe_dsa),
    "gpt2": Family("GPT2LMHeadModel", gpt2.gpt2),
    "gpt_oss": Family("GptOssForCausalLM", gpt_oss.gpt_oss),
    "granite": Family("GraniteForCausalLM", granite.granite),
    "granitemoe": Family("GraniteMoeForCausalLM", granite.granite_moe),
    "granitemoehybrid": Family("GraniteMoeHybridForCausalLM", granite.granite_4),
    "hy_v3": Family("HYV3ForCausalLM", hunyuan.hy_v3),
    "idefics3": Family("Idefics3ForConditionalGeneration", idefics.idefics3, Idefics3Tower),
    "kimi_k2": Family("DeepseekV3ForCausalLM", deepseek.deepseek_v3),
    "kimi_k25": Family(
        "Kimi_K25ForConditionalGeneration",
        deepseek.kimi_k25,
        alias="KimiK25ForConditionalGeneration",
    ),
    "kimi_linear": Family("KimiLinearForCausalLM", kimi.kimi_linear),
    "laguna": Family("LagunaForCausalLM", laguna.laguna),
    "lfm2": Family("Lfm2ForCausalLM", lfm2.lfm2),
    "lfm2_moe": Family("Lfm2MoeForCausalLM", lfm2.lfm2_moe),
    "llama": Family("LlamaForCausalLM", llama.llama),
    "mimo_v2_flash": Family("MiMoV2FlashForCausalLM", mimo.mimo_v2_flash),
    "minimax_m2": Family("MiniMaxM2ForCausalLM", minimax.minimax_m2),
    "ministral": Family("MinistralForCausalLM", mistral.mistral),
    "ministral3": Family("Ministral3ForCausalLM", mistral.ministral3),
    "mistral": Family("MistralForCausalLM", mistral.mistral),
    "mistral3": Family("Mistral3ForConditionalGeneration", mistral.mistral3, PixtralTower),
    "mistral4": Family("Mistral4ForCausalLM", deepseek.mistral4),
    "mixtral": Family("MixtralForCausalLM", mistral.mixtral),
    "muse_glimmer": Family("MuseGlimmerForConditionalGeneration", muse.muse_glimmer),
    "nemotron_h": Family("NemotronHForCausalLM", nemotron.nemotron_h),
    "olmoe": Family("OlmoeForCausalLM", olmoe.olmoe),
    "phi3": Family("Phi3ForCausalLM", phi3.phi3),
    "qwen2": Family("Qwen2ForCausalLM", qwen.qwen2),
    "qwen2_5_vl": Family("Qwen2_5_VLForConditionalGeneration", qwen.qwen2_5_vl, Qwen25Tower),
    "qwen2_moe": Family("Qwen2MoeForCausalLM", qwen.qwen2_moe),
    "qwen3": Family("Qwen3ForCausalLM", qwen.qwen3),
    "qwen3_5": Family("Qwen3_5ForConditionalGeneration", qwen3_5.qwen3_5, Qwen3Tower),
    "qwen3_5_moe": Family("Qwen3_5MoeForConditionalGeneration", qwen3_5.qwen3_5_moe, Qwen3Tower),
    "qwen3_5_moe_text": Family("Qwen3_5MoeForCausalLM", qwen3_5.qwen3_5_moe),
    "qwen3_5_text": Family("Qwen3_5ForCausalLM", qwen3_5.qwen3_5),
    "qwen3_moe": Family("Qwen3MoeForCausalLM", qwen.qwen3_moe),
    "qwen3_next": Family("Qwen3NextForCausalLM", qwen3_5.qwen3_next),
    "qwen3_vl": Family("Qwen3VLForConditionalGeneration", qwen.qwen3_vl, Qwen3Tower),
    "qwen3_vl_moe": Family("Qwen3VLMoeForConditionalGeneration", qwen.qwen3_vl_moe, Qwen3Tower),
    "qwen4": Family("Qwen4ForConditionalGeneration", qwen4.qwen4),
    "qwen4_exp": Family("Qwen4ExpForConditionalGeneration", qwen4.qwen4_moe),
    "qwen4_exp_text": Family("Qwen4ExpForCausalLM", qwen4.qwen4_moe),
    "qwen4_moe": Family("Qwen4MoeForConditionalGeneration", qwen4.qwen4_moe),
    "qwen4_moe_text": Family("Qwen4MoeForCausalLM", qwen4.qwen4_moe),
    "qwen4_text": Family("Qwen4ForCausalLM", qwen4.qwen4),
    "smollm3": Family("SmolLM3ForCausalLM", smollm3.smollm3),
    "step3p5": Family("Step3p5ForCausalLM", step.step3p5),
    "step3p7": Family("Step3p7ForConditionalGeneration", step.step3p5),
    "whisper": Family("WhisperForConditionalGeneration", whisper.Whisper),
}
