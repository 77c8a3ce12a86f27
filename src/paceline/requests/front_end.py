"""The parts that `LLMEngine` and `AsyncLLM` share, put together."""

import dataclasses
import logging
import secrets
from collections.abc import Container
from dataclasses import dataclass
from typing import Self

from paceline.checks import shown
from paceline.compat.options import warn_about_variables
from paceline.config import EngineArgs, ModelConfig
from paceline.config.generation import GenerationConfig
from paceline.config.parallel import num_ranks
from paceline.config.pooling import Pooling, read_pooling
from paceline.config.speech import check_speech_options, read_speech
from paceline.exceptions import ConfigError, ValidationError
from paceline.messages import EngineInfo
from paceline.requests.adapters import AdapterFinder
from paceline.requests.admission import Admission
from paceline.requests.constraints import configured_markers
from paceline.requests.media import MediaReader
from paceline.requests.pooling import PoolingAdmission
from paceline.requests.prompts import PromptReader
from paceline.requests.stats_log import StatsLog
from paceline.requests.tracker import Tracker
from paceline.text.auto import load_tokenizer
from paceline.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

_WRONG_TASK = {
    "generate": "does not generate text: it gives embeddings or scores. Load one that generates",
    "embed": "gives no embeddings. Load an embedding model, or set convert to 'embed'",
    "token_embed": "gives no vector for each token. Set pooler_config's task to 'token_embed'",
    "score": "gives no scores. Load a cross-encoder or an embedding model",
    "classify": "does not classify. Load one that was trained for sequence classification",
    "pool": "gives no embeddings or classes. Load a pooling model",
    "transcription": "does not transcribe speech. Load a Whisper model",
}
_ONLY_SPEECH = "only transcribes speech. Use /v1/audio/transcriptions, or load one that reads text"


def checked_copy(args: EngineArgs) -> EngineArgs:
    """The engine's own copy of the options, checked again since the caller may have set some."""
    if not isinstance(args, EngineArgs):
        raise ConfigError(f"An engine is made from EngineArgs, but got {shown(args)}.")
    warn_about_variables()
    copy = dataclasses.replace(args)
    configured_markers(copy)  # a wrong name fails before the model is loaded
    return copy


def fresh_seed() -> int:
    seed = secrets.randbits(63)
    logger.info("The seed is %d. Give it as --seed to draw the same samples again.", seed)
    return seed


def has_local_worker(args: EngineArgs) -> bool:
    """Whether the engine's own process is sure to run the model, and so to need torch."""
    is_whole = num_ranks(args) == 1
    return is_whole and args.distributed_executor_backend in ("auto", "uni")


@dataclass(frozen=True)
class ModelText:
    """What the front end reads from a model's files. It needs no engine, and no torch."""

    vocab_size: int
    tokenizer: Tokenizer | None
    generation: GenerationConfig
    pooling: Pooling | None
    config: ModelConfig

    @classmethod
    def load(cls, args: EngineArgs) -> Self:
        config = ModelConfig.load(args)
        if read_speech(config):
            check_speech_options(args)
        pooling = read_pooling(args, config)
        generation = GenerationConfig({}, ()) if pooling else GenerationConfig.load(args, config)
        tokenizer = None if args.skip_tokenizer_init else load_tokenizer(args, config.files)
        return cls(config.vocab_size, tokenizer, generation, pooling, config)

    @property
    def eos_token_ids(self) -> tuple[int, ...]:
        own = self.tokenizer.eos_token_id if self.tokenizer else None
        return self.generation.ending_ids(own, self.vocab_size)

    def difference(self, other: Self) -> str | None:
        """Names the first part that differs, if any does."""
        ours, theirs = self._parts(), other._parts()
        return next((name for name in ours if ours[name] != theirs[name]), None)

    def _parts(self) -> dict[str, object]:
        tokenizer = self.tokenizer
        return {
            "vocabulary": (self.vocab_size, tokenizer and tokenizer.get_vocab()),
            "chat template": tokenizer and tokenizer.chat_template,
            "end-of-sequence tokens": set(self.eos_token_ids),
            "sampling defaults": self.generation.sampling_defaults,
            "pooling": self.pooling,
        }


class FrontEnd:
    def __init__(
        self, args: EngineArgs, model: ModelText, info: EngineInfo, label: str = ""
    ) -> None:
        if args.seed is None:  # with a fixed one, two servers would give the same "random" samples
            args.seed = fresh_seed()
        speech = read_speech(model.config)
        if speech:  # these need NumPy, which is slow to import
            from paceline.requests.speech import SpeechPrompts, SpeechReader
        reader = SpeechPrompts if speech else PromptReader
        self.prompts = reader(model.tokenizer, model.vocab_size, info.max_model_len)
        self.admission = Admission(
            args,
            self.prompts,
            model.tokenizer,
            model.eos_token_ids,
            model.vocab_size,
            info.max_model_len,
        )
        shared = args, model.config, info, self.prompts
        settings = model.generation.whisper_settings
        self.media = SpeechReader(*shared, speech, settings) if speech else MediaReader(*shared)
        self.adapters = AdapterFinder(args)
        self.tasks: tuple[str, ...] = ("transcription" if speech else "generate",)
        if model.pooling is not None:
            self.tasks = model.pooling.tasks
            self._pooling = PoolingAdmission(args, model.pooling, self.prompts, info.max_model_len)
        self.tracker = Tracker()
        if not args.disable_log_stats:
            num_blocks = info.num_blocks * args.data_parallel_size
            self.tracker.observers.append(StatsLog(num_blocks, label=label))

    def require(self, task: str) -> None:
        """A model that transcribes also generates, from prompts that have audio."""
        if task not in self.tasks and (task, self.tasks) != ("generate", ("transcription",)):
            raise wrong_task(task, self.tasks)

    def pooling_for(self, task: str) -> PoolingAdmission:
        """A model that embeds each token does that when it is asked to embed."""
        self.require("token_embed" if task == "embed" and "token_embed" in self.tasks else task)
        return self._pooling


def wrong_task(task: str, able_to: Container[str] = ()) -> ValidationError:
    problem = _ONLY_SPEECH if "transcription" in able_to else _WRONG_TASK[task]
    if task == "embed" and "token_embed" in able_to:
        problem = "gives a vector for each token. For one vector, leave out pooler_config's task"
    return ValidationError(f"This model {problem}.", parameter="model")
