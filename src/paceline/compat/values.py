"""Values and keys that only pick among vLLM's kernels or loaders, in options that paceline has."""

import logging
import re
from typing import Any, NamedTuple

logger = logging.getLogger(__name__)


class _StandIn(NamedTuple):
    theirs: str  # a regex, in any case
    ours: str
    reason: str


_STAND_INS = {
    "load_format": _StandIn(
        "hf|fastsafetensors|instanttensor|runai_streamer|npcache|mistral",
        "auto",
        "paceline has one loader, for the weights in Hugging Face's layout",
    ),
    "tokenizer_mode": _StandIn(
        "deepseek_v32|deepseek_v4|deepseek_v41|glm5_next|qwen4",
        "auto",
        "paceline reads the model's tokenizer.json and its chat template",
    ),
    "attention_backend": _StandIn(
        r"(TRITON_)?FLASHINFER\w*|\w*MLA\w*|ROCM_(\w+_)?ATTN|FLEX_ATTENTION|TRITON_FLASH_ATTN"
        r"|(FLASH|TRITON)_ATTN_DIFFKV|HPC_ATTN|B12X|STEP5_DSA|CAKE",
        "auto",
        "paceline has its own kernels in that library's place",
    ),
    "kv_cache_dtype": _StandIn("fp8_ds_mla", "fp8", "paceline has one layout for a cache in FP8"),
}
# Whatever drafts and however it runs, only the model's own draws are accepted.
_DRAFTER_KEYS = (
    "attention_backend",
    "enable_adaptive_verification",
    "enforce_eager",
    "moe_backend",
    "num_speculative_tokens_per_batch_size",
)


def replace_values(options: dict[str, Any]) -> None:
    for name, (theirs, ours, reason) in _STAND_INS.items():
        value = getattr(options.get(name), "name", options.get(name))  # or an enumeration's member
        if isinstance(value, str) and len(value) <= 64 and re.fullmatch(theirs, value, re.I):
            logger.info("%s=%r is taken as %r: %s.", name, value, ours, reason)
            options[name] = ours
    if isinstance(drafter := options.get("speculative_config"), dict):
        for key in filter(drafter.__contains__, _DRAFTER_KEYS):
            reason = "paceline chooses how a drafter runs, and adapts the drafts' length"
            logger.info("speculative_config.%s has no effect: %s.", key, reason)
        options["speculative_config"] = {k: v for k, v in drafter.items() if k not in _DRAFTER_KEYS}
