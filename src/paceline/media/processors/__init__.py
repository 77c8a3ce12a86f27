"""Each family's rules for resizing media and for the tokens that stand for it.

A processor only does arithmetic on the config's sizes. It needs neither Pillow nor transformers,
and cannot disagree with the worker.
"""

from paceline.media.processors.base import Processor
from paceline.media.processors.gemma import Gemma3, Gemma4
from paceline.media.processors.idefics3 import Idefics3
from paceline.media.processors.mistral3 import Mistral3
from paceline.media.processors.qwen import Qwen2Video, Qwen3Image, Qwen3Video, QwenImage

_QWEN3: dict[str, type[Processor]] = {"image": Qwen3Image, "video": Qwen3Video}

# By model_type, and then by kind.
PROCESSORS: dict[str, dict[str, type[Processor]]] = {
    "gemma3": {"image": Gemma3},
    "gemma4": {"image": Gemma4},
    "gemma4_unified": {"image": Gemma4},
    "idefics3": {"image": Idefics3},
    "mistral3": {"image": Mistral3},
    "qwen2_5_vl": {"image": QwenImage, "video": Qwen2Video},
    "qwen3_5": _QWEN3,
    "qwen3_5_moe": _QWEN3,
    "qwen3_vl": _QWEN3,
    "qwen3_vl_moe": _QWEN3,
}
