"""One model as it is served: its engine, options and adapters, and the requests that are open."""

import math
import re
from collections.abc import Iterable

from paceline.api.async_llm import AsyncLLM
from paceline.lora.request import LoRARequest
from paceline.sampling_params import SamplingParams
from paceline.server import limits
from paceline.server.adapters import ServedAdapters
from paceline.server.args import ServiceArgs, served_names
from paceline.server.errors import ApiError
from paceline.server.generation import Generation
from paceline.text.reply import ReplyFormat
from paceline.text.tokenizer import Tokenizer

_ID_PREFIX = re.compile(r"^(cmpl-|chatcmpl-|msg_)")
_BACKENDS_WITHOUT_TAGS = ("outlines", "lm-format-enforcer")


class Service:
    """An engine with the options that it is served under, and the load on it."""

    def __init__(self, engine: AsyncLLM, args: ServiceArgs, queue_limit: float = math.inf) -> None:
        self.engine = engine
        self.args = args
        self.model_names = served_names(engine.args)
        self.model_name = self.model_names[0]
        self.fingerprint = args.fingerprint(engine.args)
        self.adapters = ServedAdapters(engine, self.model_names)
        self.reply_format = self.choose_reply_format(None)
        backend = engine.args.structured_outputs.backend
        self.has_structural_tags = backend not in _BACKENDS_WITHOUT_TAGS
        self.open_generations: dict[Generation, int] = {}  # to the number of sequences in each
        self._num_open_sequences = 0
        self._queue_limit = queue_limit

    async def load_adapters(self) -> None:
        """Those that the options name. A bad one raises ValidationError."""
        for name, path in self.args.adapter_paths(self.engine.args).items():
            await self.adapters.load(name, path)

    def choose_reply_format(self, chat_template: str | None) -> ReplyFormat:
        """From the options, or else from the template: a request's own, or the model's."""
        options = self.engine.args
        return ReplyFormat.choose(
            self.engine.tokenizer,
            chat_template,
            options.reasoning_parser,
            options.reasoning_config,
            self.args.tool_call_parser,
            self.args.default_chat_template_kwargs,
        )

    def find_model(self, name: str | None) -> LoRARequest | None:
        """The adapter of that name, or None for the base model."""
        if not name or name in self.model_names:
            return None
        if name not in self.adapters.by_name:
            raise no_such_model(name, [*self.model_names, *self.adapters.by_name])
        return self.adapters.by_name[name]

    def tokenizer(self, needed_for: str) -> Tokenizer:
        if self.engine.tokenizer is None:
            message = f"`{needed_for}` needs a tokenizer, and the server was started without one."
            raise ApiError(400, message, needed_for)
        return self.engine.tokenizer

    def open(self, num_prompts: int, params: SamplingParams, field: str = "prompt") -> Generation:
        num_sequences = num_prompts * params.n
        if num_sequences > limits.MAX_SEQUENCES:
            raise ApiError(
                400,
                f"The request asks for {num_sequences} sequences (prompts times n), and the limit "
                f"is {limits.MAX_SEQUENCES}. Split it into several.",
                "n" if params.n > 1 else field,
            )
        if self._num_open_sequences >= self._queue_limit:
            raise ApiError(503, "The server's queue is full. Try again shortly.")
        generation = Generation(params)
        self.open_generations[generation] = num_sequences
        self._num_open_sequences += num_sequences
        return generation

    async def abort(self, reply_ids: Iterable[str] | None, tenant: str | None = None) -> int:
        """The generations with these ids, or all; with a `tenant`, only its own. Gives how many."""
        wanted = {name for one in reply_ids or () for name in (one, _ID_PREFIX.sub("", one))}
        found = [
            one
            for one in self.open_generations
            if (reply_ids is None or one.call_id in wanted) and tenant in (None, one.tenant)
        ]
        await self.engine.abort([stream.request_id for one in found for stream in one.streams])
        return len(found)

    def close(self, generation: Generation) -> None:
        self._num_open_sequences -= self.open_generations.pop(generation)
        generation.close()


def no_such_model(name: str | None, served: Iterable[str]) -> ApiError:
    message = f"The model `{name}` does not exist. Served: {', '.join(served)}."
    return ApiError(404, message, "model")
