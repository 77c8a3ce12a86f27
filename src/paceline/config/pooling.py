"""`Pooling`: whether a model gives a vector or a score in place of text, and how."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

from paceline.config import sentence_transformers
from paceline.config.args import EngineArgs
from paceline.config.model import ModelConfig
from paceline.exceptions import ConfigError

ENCODERS = ("bert", "roberta", "xlm-roberta")


@dataclass(frozen=True, kw_only=True)
class Pooling:
    is_encoder: bool
    task: Literal["embed", "score"] = "embed"  # "score" is a cross-encoder's
    method: str  # one of `pooler.METHODS`
    use_activation: bool = True  # unit length for an embedding, a sigmoid for a score
    similarity: str = "cosine"  # how two embeddings are scored
    context_length: int
    default_context_length: int
    size: int  # of an embedding
    shorter_sizes: range | tuple[int, ...] = ()  # that it was trained to be cut to

    # How a text becomes tokens.
    prompts: dict[str, str] = field(default_factory=dict)  # text to put before an input, by name
    default_prompt_name: str | None = None
    pools_prompt: bool = True  # whether the prompt's own tokens count in the pooled vector
    message_format: str | None = None  # if set, an input is a user's message in the chat template
    template_options: dict[str, Any] = field(default_factory=dict)
    lower_case: bool = False
    truncation_side: Literal["left", "right"] = "right"  # the end that loses tokens

    @property
    def needs_whole_prompts(self) -> bool:
        """Whether all of a prompt must be computed in one step, with nothing from a cache."""
        return self.is_encoder or self.method != "LAST"


def first_position(config: ModelConfig) -> int:
    """RoBERTa counts positions from just after its padding id."""
    return config.size("pad_token_id", 1, least=0) + 1 if "roberta" in config.model_type else 0


def read_pooling(args: EngineArgs, config: ModelConfig) -> Pooling | None:
    """None for a model that generates."""
    if not _pools(args, config):
        if args.pooler_config:
            raise ConfigError("pooler_config is for pooling models. Set runner to 'pooling' too.")
        return None
    if args.enable_lora:
        raise ConfigError("enable_lora is not supported for pooling models. Merge the adapter in.")
    is_encoder, offset = config.model_type in ENCODERS, first_position(config)
    size, overrides = config.size("hidden_size"), args.pooler_config or {}
    listed = tuple(config.integers("matryoshka_dimensions", []))
    pooling = Pooling(
        is_encoder=is_encoder,
        method="CLS" if is_encoder else "LAST",
        context_length=config.context_length - offset,
        default_context_length=config.default_context_length - offset,
        size=size,
        shorter_sizes=listed or range(1, size if config.get("is_matryoshka") else 1),
    )
    if _has_head(config) and args.convert != "embed":
        pooling = _as_cross_encoder(pooling, config)
        if overrides.get("pooling_type", "CLS") != "CLS":
            raise ConfigError("A cross-encoder's pooling_type is CLS. Leave it out.")
    elif args.convert == "classify":
        raise ConfigError(f"convert 'classify' needs a trained head, and {args.model} has none.")
    elif not _has_head(config):
        pooling = sentence_transformers.apply_to_embedder(
            pooling, config, overrides.get("pooling_type")
        )
    return replace(
        pooling,
        method=overrides.get("pooling_type", pooling.method),
        use_activation=overrides.get("use_activation", pooling.use_activation),
    )


def _pools(args: EngineArgs, config: ModelConfig) -> bool:
    is_converted = args.convert in ("embed", "classify")
    cannot_generate = config.model_type in ENCODERS or _has_head(config)
    if args.runner == "generate":
        if is_converted or cannot_generate:
            cause = f"convert is {args.convert!r}" if is_converted else f"{args.model} only pools"
            raise ConfigError(f"runner is 'generate', but {cause}. Leave runner out.")
        return False
    if args.runner == "pooling" or is_converted or cannot_generate:
        return True
    is_bare = any(name.endswith("Model") and "LM" not in name for name in config.architectures)
    if is_bare and not config.get("auto_map"):
        return True
    # An embedding model that is taken for one that generates refuses to embed, which is safe.
    return config.files.probe("modules.json") is not None


def _has_head(config: ModelConfig) -> bool:
    return any(name.endswith("ForSequenceClassification") for name in config.architectures)


def _as_cross_encoder(pooling: Pooling, config: ModelConfig) -> Pooling:
    if not pooling.is_encoder:
        raise config.unsupported("Choose a cross-encoder that is a BERT, RoBERTa or XLM-RoBERTa.")
    labels = len(config.section("id2label").fields) or config.size("num_labels", 2)
    if labels != 1:
        raise config.unsupported(f"It classifies into {labels} labels. Choose one with one score.")
    return sentence_transformers.apply_to_cross_encoder(replace(pooling, task="score"), config)
