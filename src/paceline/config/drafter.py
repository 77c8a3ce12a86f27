"""`Speculation`: `speculative_config`, completed from the drafter's own config.json."""

from dataclasses import dataclass, replace
from typing import Any

from paceline.config.args import EngineArgs
from paceline.config.block_drafter import (
    BLOCK_METHODS,
    BlockSettings,
    block_method,
    read_block_settings,
)
from paceline.config.model import ModelConfig
from paceline.config.speculation import MAX_DRAFT_LENGTH, combine
from paceline.exceptions import ConfigError

ASSISTANTS = ("gemma4_assistant", "gemma4_unified_assistant")  # MTP heads in files of their own
MAX_STEP_DRAFTS = 512  # bounds the logits; a step this large has no compute to spare anyway
EXCERPT_TOKENS = 511  # of an earlier reply, that a row holds for the method suffix
_UNLIMITED = 2**31
_USUAL_LENGTHS = {"mtp": 3, "suffix": 16}
_SPECULATORS = ("eagle", "eagle3", *BLOCK_METHODS)  # the methods that its layout can state


@dataclass(frozen=True)
class SuffixSettings:
    depth: int  # how many of a sequence's last tokens are matched
    corpus_tokens: int  # of earlier replies, at most
    max_replies: int

    @property
    def keeps_replies(self) -> bool:
        return self.corpus_tokens > 0 and self.max_replies > 0


@dataclass(frozen=True, kw_only=True)
class Speculation:
    method: str
    max_length: int  # of a draft
    is_adaptive: bool = True
    max_context: int = _UNLIMITED  # a sequence gets no drafts past this many tokens
    lookup: tuple[int, int] = (5, 5)  # ngram's shortest and longest match
    shares_noise: bool = True  # whether a drafter draws as the target will, or is greedy
    args: EngineArgs | None = None  # the drafter's, as is the next
    config: ModelConfig | None = None
    blocks: BlockSettings | None = None  # of a head that drafts a block at a time
    suffix: SuffixSettings | None = None

    @property
    def reads_states(self) -> bool:
        """Whether the drafter reads the target's hidden states."""
        return self.reads_ahead or self.blocks is not None

    @property
    def reads_ahead(self) -> bool:
        """Whether the drafter's cache entry at a position depends on the next token."""
        return self.method in ("eagle", "eagle3", "mtp")


def read_speculation(args: EngineArgs) -> Speculation | None:
    """Reads no weights."""
    if not (keys := combine(args)):
        return None
    draft_args = config = blocks = None
    method, max_context = keys.get("method"), keys.get("max_model_len", _UNLIMITED)
    if "model" in keys:
        draft_args = EngineArgs(
            keys["model"],
            revision=keys.get("revision"),
            quantization=keys.get("quantization"),
            download_dir=args.download_dir,
            load_format="dummy" if args.load_format == "dummy" else "auto",
            trust_remote_code=args.trust_remote_code,
            seed=args.seed,
        )
        config = _flatten(ModelConfig.load(draft_args))
        is_assistant = config.model_type in ASSISTANTS and method in (None, "mtp")
        method = "mtp" if is_assistant else _settle_method(method, config)
        if method == "draft_model":
            max_context = min(max_context, config.default_context_length)
        elif method in BLOCK_METHODS:
            blocks = read_block_settings(method, config)
    assert method is not None
    length = keys.get("num_speculative_tokens") or _suggested_length(method, config, blocks)
    return Speculation(
        method=method,
        max_length=length,
        is_adaptive=keys.get("adaptive", True),
        max_context=max_context,
        lookup=(keys.get("prompt_lookup_min", 5), keys.get("prompt_lookup_max", 5)),
        shares_noise=keys.get("draft_sample_method") != "greedy",
        args=draft_args,
        config=config,
        blocks=blocks,
        suffix=_read_suffix(keys, args) if method == "suffix" else None,
    )


def _read_suffix(keys: dict[str, Any], args: EngineArgs) -> SuffixSettings:
    """Whoever turns the prefix cache off may want requests to share nothing, replies included."""
    return SuffixSettings(
        keys.get("suffix_decoding_max_tree_depth", 24),
        keys.get("suffix_decoding_corpus_tokens", 2**20 if args.enable_prefix_caching else 0),
        keys.get("suffix_decoding_max_cached_requests", 10_000),
    )


def _flatten(config: ModelConfig) -> ModelConfig:
    """The speculators layout keeps the layer's fields in a section of their own."""
    if config.get("speculators_model_type") is None:
        return config
    layer = config.section("transformer_layer_config").fields
    stated = {name: value for name, value in config.fields.items() if value is not None}
    del stated["rope_parameters"]  # the layer's own may be in the older spelling
    return replace(config, fields={"norm_before_residual": True} | stated | layer).canonical({})


def _settle_method(asked: str | None, config: ModelConfig) -> str:
    """An original EAGLE head has a plain Llama's config, so only its name can give it away."""
    model, labels = config.files.model, " ".join([config.model_type, *config.architectures]).lower()
    stated = config.get("speculators_model_type") or block_method(config)
    if stated is None and ("eagle3" in labels or config.get("draft_vocab_size")):
        stated = "eagle3"
    if stated not in (None, *_SPECULATORS):
        raise config.bad_field("speculators_model_type", stated, f"one of {_SPECULATORS}")
    if asked and stated and asked != stated:
        raise ConfigError(
            f"speculative_config.method is {asked!r}, but {model} is a head for {stated!r}. "
            "Change the method, or leave it out."
        )
    hints = f"{labels} {model.rstrip('/').rpartition('/')[2].lower()}"
    guess = next((name for name in ("eagle3", "eagle") if name in hints), "draft_model")
    return str(asked or stated or guess)


def _suggested_length(method: str, config: ModelConfig | None, blocks: BlockSettings | None) -> int:
    if method in _USUAL_LENGTHS:
        return _USUAL_LENGTHS[method]
    proposals: Any = config and config.section("speculators_config").get("proposal_methods")
    first = proposals[0] if isinstance(proposals, list) and proposals else None
    length = first.get("speculative_tokens") if isinstance(first, dict) else None
    if length is None and blocks is not None and blocks.num_drafts:
        length = min(blocks.num_drafts, MAX_DRAFT_LENGTH)
    if type(length) is not int or not 1 <= length <= MAX_DRAFT_LENGTH:
        raise ConfigError("speculative_config needs the key num_speculative_tokens. Try 4.")
    return length
