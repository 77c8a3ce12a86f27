"""`Pooling`: whether a model gives a vector or a score in place of text, and how."""

import re
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from paceline.config import sentence_transformers
from paceline.config.args import EngineArgs
from paceline.config.model import ModelConfig
from paceline.exceptions import ConfigError

ENCODERS = ("bert", "roberta", "xlm-roberta")
_TOKEN_METHODS = ("from_2_way_softmax", "no_post_processing")


@dataclass(frozen=True, kw_only=True)
class Pooling:
    is_encoder: bool
    task: Literal["embed", "score"] = "embed"  # "score" is that of a model with a trained head
    labels: tuple[str, ...] = ()  # one for each of the head's outputs
    # For a model with no saved head: the tokens whose logits stand for its outputs. Two tokens
    # for one label give the second's logit less the first's.
    label_tokens: tuple[str, ...] = ()
    uses_softmax: bool = False  # whether the labels exclude each other
    method: str  # one of `pooler.METHODS`
    use_activation: bool = True  # unit length for an embedding; a sigmoid or softmax for a head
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
    def is_per_token(self) -> bool:
        return self.method == "ALL"

    @property
    def tasks(self) -> tuple[str, ...]:
        """What requests can ask of the model. The first is its own."""
        if self.task == "embed":
            return "token_embed" if self.is_per_token else "embed", "score"
        return ("classify", "score") if len(self.labels) == 1 else ("classify",)

    @property
    def needs_whole_prompts(self) -> bool:
        """Whether all of a prompt must be computed in one step, with nothing from a cache."""
        return self.is_encoder or self.method not in ("LAST", "ALL")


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
    classifies = _has_head(config) and args.convert != "embed"
    _check_task(overrides.get("task"), classifies, config)
    if classifies:
        pooling = _with_head(pooling, config)
        if overrides.get("pooling_type", pooling.method) != pooling.method:
            raise ConfigError(f"This classifier's pooling_type is {pooling.method}. Leave it out.")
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


def _check_task(task: str | None, classifies: bool, config: ModelConfig) -> None:
    if task is not None and (task == "classify") != classifies:
        cure = "Set convert to 'embed'" if classifies else "Load a model with a trained head"
        raise ConfigError(f"pooler_config's task {task!r} does not suit this model. {cure}.")
    for name in config.architectures if task == "token_embed" else ():
        if re.search("ColBERT|BgeM3", name):
            raise config.unsupported(f"{name} projects each token's state. Choose a plain encoder.")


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


def _with_head(pooling: Pooling, config: ModelConfig) -> Pooling:
    named = config.section("id2label").fields
    count = len(named) or config.size("num_labels", 2)
    method = (
        "from_2_way_softmax" if config.get("is_original_qwen3_reranker") else config.get("method")
    )
    if method and (tokens := config.get("classifier_from_token")) and not pooling.is_encoder:
        if method not in _TOKEN_METHODS:
            raise config.bad_field("method", method, " or ".join(_TOKEN_METHODS))
        is_pair = method == "from_2_way_softmax"
        is_text = isinstance(tokens, list) and all(isinstance(token, str) for token in tokens)
        if not is_text or (is_pair and len(tokens) != 2):
            raise config.bad_field(
                "classifier_from_token", tokens, "two tokens" if is_pair else "tokens"
            )
        pooling, count = replace(pooling, label_tokens=tuple(tokens)), 1 if is_pair else len(tokens)
    labels = tuple(str(named.get(str(index), f"LABEL_{index}")) for index in range(count))
    pooling = replace(pooling, task="score", labels=labels)
    pooling = sentence_transformers.apply_to_cross_encoder(pooling, config)
    if count == 1:
        return pooling
    problem = config.get("problem_type", "single_label_classification")
    is_single = problem == "single_label_classification"
    return replace(pooling, uses_softmax=is_single, use_activation=problem != "regression")
