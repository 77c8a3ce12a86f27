"""Checkpoints that have all but weights, and the front end that reads their prompts."""

import asyncio
import json
from functools import cache

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from paceline.config import EngineArgs
from paceline.messages import EngineInfo, MediaLimits
from paceline.requests.front_end import FrontEnd, ModelText
from paceline.requests.prompts import ChatOptions

QWEN = {
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
}
GEMMA = {"boi": "<boi>", "image": "<soft>", "eoi": "<eoi>"}
AREA = {"shortest_edge": 4096, "longest_edge": 200_000}
# The tokens that config.json names, its other fields, the processor's settings, and the marker.
FAMILIES = {
    "idefics3": (
        {"image_token_id": "<image>"},
        {"scale_factor": 2, "vision_config": {"image_size": 64, "patch_size": 16}},
        {"size": {"longest_edge": 192}, "max_image_size": {"longest_edge": 64}},
        "<image>",
    ),
    "qwen2_5_vl": (
        QWEN,
        {},
        {"min_pixels": 3136, "max_pixels": 200_000},
        "<|vision_start|><|image_pad|><|vision_end|>",
    ),
    "qwen3_vl": (
        QWEN,
        {},
        {"size": AREA, "patch_size": 16},
        "<|vision_start|><|image_pad|><|vision_end|>",
    ),
    "gemma3": (
        {f"{name}_token_index": token for name, token in GEMMA.items()},
        {"mm_tokens_per_image": 9, "vision_config": {"image_size": 84}},
        {"size": {"height": 84, "width": 84}, "do_pan_and_scan": None},
        "<boi>",
    ),
    "gemma4": (
        {f"{name}_token_id": token for name, token in GEMMA.items()},
        {},
        {"max_soft_tokens": 70},
        "<soft>",
    ),
    "mistral3": (
        {"image_token_index": "[IMG]"},
        {"vision_config": {"patch_size": 14, "image_size": 1540}},
        {"size": {"longest_edge": 280}, "patch_size": 14},
        "[IMG]",
    ),
}
FAMILIES["qwen3_5"] = FAMILIES["qwen3_vl"]
SPECIAL = [
    *("<pad>", "</s>", *QWEN.values(), *GEMMA.values(), "[IMG]", "[IMG_BREAK]", "[IMG_END]"),
    *("<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", "<|video|>"),
]
TEMPLATE = """{% for m in messages %}{{ m.role }}:
{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}\
{% if part.type == 'image' %}{{ 'MARKER' }}{% elif part.type == 'video' %}\
<|vision_start|><|video_pad|><|vision_end|>{% else %}{{ part.text | trim }}{% endif %}\
{% endfor %}{% endif %}</s>{% endfor %}"""


class Front:
    """As `LLM` uses it, but with no engine behind it."""

    def __init__(self, folder, context=32768, max_frame_rows=4096, **options):
        self.folder, args = folder, EngineArgs(folder, seed=0, **options)
        limits = MediaLimits(
            kinds=("image", "video"),
            num_pages=1024,
            page_size=16,
            max_length=16384,
            max_frame_rows=max_frame_rows,
        )
        sizes = "max_num_seqs max_num_batched_tokens block_size num_blocks kv_cache_bytes"
        fields = dict.fromkeys(sizes.split(), 16) | {"max_model_len": context, "media": limits}
        text = ModelText.load(args)
        front = FrontEnd(args, text, EngineInfo(platform="cpu", device="", dtype="", **fields))
        self.tokenizer, self._prompts, self._media = text.tokenizer, front.prompts, front.media

    def read(self, prompt):
        read = self._prompts.read(prompt)
        asyncio.run(self._media.load(read, add_special_tokens=False))
        return read

    def chat(self, messages, **options):
        return self.read(self._media.render_chat(messages, ChatOptions(**options)))

    def item(self, source, kind="image", **kwargs):
        content = [{"type": kind, kind: source}]
        [item] = self.chat([{"role": "user", "content": content}], mm_processor_kwargs=kwargs).media
        return item


@pytest.fixture(scope="package")
def checkpoint(tmp_path_factory):
    tokenizer = Tokenizer(models.BPE())
    # Line breaks and signs merge, as they do at the edges of real models' images.
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=SPECIAL, initial_alphabet=alphabet)
    trainer.show_progress = False
    tokenizer.train_from_iterator(["\n\n\n", ":\n<", "\n\nand"], trainer)

    @cache
    def write(family):
        tokens, fields, settings, marker = FAMILIES[family]
        config = {name: tokenizer.token_to_id(token) for name, token in tokens.items()}
        config |= {"model_type": family, "vocab_size": 512, **fields}
        template = TEMPLATE.replace("MARKER", marker)
        folder = tmp_path_factory.mktemp(family)
        tokenizer.save(str(folder / "tokenizer.json"))
        for name, content in {
            "config": config,
            "preprocessor_config": settings,
            "tokenizer_config": {"eos_token": "</s>", "chat_template": template},
        }.items():
            (folder / f"{name}.json").write_text(json.dumps(content))
        return folder

    return write


@pytest.fixture(scope="package")
def front(checkpoint):
    return lambda family="qwen3_vl", **options: Front(checkpoint(family), **options)
