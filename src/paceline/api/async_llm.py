"""`AsyncLLM`: streaming generation on an event loop, with the engine in its own process."""

import asyncio
import logging
import weakref
from collections import deque
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from typing import Any, Self, TypeVar

from paceline import checks
from paceline.api import wire
from paceline.api.engine_process import EngineProcess
from paceline.api.front_end import FrontEnd, ModelText, settled_args
from paceline.api.grammar_checks import GrammarChecks
from paceline.api.observer import Observer
from paceline.api.pooling import PoolingJob, PoolingOptions
from paceline.api.prompts import ChatOptions
from paceline.api.request import Request
from paceline.api.stream import OutputStream, Waker
from paceline.config import EngineArgs
from paceline.exceptions import EngineDeadError
from paceline.inputs import PromptType, TokensPrompt
from paceline.lora.request import LoRARequest
from paceline.messages import AdapterSpec, EngineStats
from paceline.outputs import EmbeddingRequestOutput, RequestOutput, ScoringRequestOutput
from paceline.pooling_params import PoolingParams
from paceline.sampling_params import SamplingParams
from paceline.text.reply.reasoning import ReasoningMarkers
from paceline.text.tokenizer import LONG_TEXT_CHARS, Tokenizer

logger = logging.getLogger(__name__)

T = TypeVar("T")
_SHUT_DOWN = "The engine has been shut down. Make a new one."
_FEW_MESSAGES = 8
_FEW_OUTPUTS = 32


class AsyncLLM:
    """Use it from one event loop at a time. Only `shutdown` may be called from elsewhere."""

    def __init__(self, engine_args: EngineArgs) -> None:
        """Blocks until the engine is ready. It needs no running loop."""
        self.args = settled_args(engine_args)
        self._process = EngineProcess(self.args)
        try:
            model = ModelText.load(self.args)  # while the child imports torch
            self.info = self._process.wait_until_ready()
        except BaseException:
            self._process.close(grace_s=0)
            raise
        self._release = weakref.finalize(self, self._process.close)
        self.vocab_size = model.vocab_size
        self.tokenizer = model.tokenizer
        self.default_sampling_params = model.generation.sampling_defaults
        self.stats = EngineStats()
        self._front = FrontEnd(self.args, model, self.info)
        self.supported_tasks = self._front.tasks
        self._wakers: dict[Request, Waker] = {}  # of the open requests
        self._answers: deque[asyncio.Future[Any]] = deque()
        self._grammar_checks = GrammarChecks(self._process.send)
        self._failure: str | None = None

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> Self:
        return cls(engine_args)

    async def generate(
        self,
        prompt: PromptType,
        sampling_params: SamplingParams,
        request_id: str,
        *,
        lora_request: LoRARequest | None = None,
        priority: int = 0,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Closing or cancelling the iterator aborts the request."""
        stream = await self.add_request(
            request_id, prompt, sampling_params, lora_request=lora_request, priority=priority
        )
        with closing(stream):
            async for output in stream:
                yield output

    async def add_request(
        self,
        request_id: str,
        prompt: PromptType,
        params: SamplingParams,
        *,
        lora_request: LoRARequest | None = None,
        priority: int = 0,
        add_special_tokens: bool = True,
        strict_length: bool = False,
        reasoning: ReasoningMarkers | None = None,
    ) -> OutputStream:
        """Queue a request, or raise ValidationError and queue nothing.

        A `max_tokens` past the context is cut to fit, or with `strict_length` refused.
        `reasoning` has this request's markers, in place of those in the engine's options.
        """
        self._connect()
        front = self._front
        front.require("generate")
        checked = front.admission.check_params(params)
        read = front.prompts.read(prompt)
        if read.token_ids is None:
            is_long = len(read.text or "") >= LONG_TEXT_CHARS
            await _run(is_long, front.prompts.tokenize, [read], add_special_tokens)
            self._connect()
        request = front.admission.admit(
            request_id,
            read,
            checked,
            priority=priority,
            strict_length=strict_length,
            markers=reasoning,
        )
        if lora_request is not None:
            request.use_adapter(lora_request, await self._adapter(lora_request))
        if checked.grammar is not None:
            await self._grammar_checks.check(checked.grammar)
            self._connect()
        stream = self._open(request)
        self._process.send(wire.Add(request.sequences))
        return stream

    async def embed(
        self,
        prompts: Sequence[PromptType],
        *,
        pooling_params: PoolingParams | None = None,
        add_special_tokens: bool = True,
        priority: int = 0,
        cache_salt: str | None = None,
    ) -> list[EmbeddingRequestOutput]:
        """As `LLM.embed`, for a list of prompts. Cancelling the call aborts them."""
        admit = self._front.pooling_for("embed").embed
        if not isinstance(prompts, list | tuple):
            raise checks.wrong("prompts", "a list of prompts", prompts)
        options = PoolingOptions(
            add_special_tokens=add_special_tokens, priority=priority, cache_salt=cache_salt
        )
        params = [pooling_params] * len(prompts)
        return await self._pool(await asyncio.to_thread(admit, prompts, params, options))

    async def score(
        self,
        data_1: str | Sequence[str],
        data_2: str | Sequence[str],
        *,
        pooling_params: PoolingParams | None = None,
        priority: int = 0,
        cache_salt: str | None = None,
    ) -> list[ScoringRequestOutput]:
        """As `LLM.score`. Cancelling the call aborts its pairs."""
        admit = self._front.pooling_for("score").score
        options = PoolingOptions(priority=priority, cache_salt=cache_salt)
        return await self._pool(
            await asyncio.to_thread(admit, data_1, data_2, pooling_params, options)
        )

    async def render_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: list[dict[str, Any]] | None = None,
        documents: list[dict[str, Any]] | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
        add_special_tokens: bool = False,
    ) -> TokensPrompt:
        """The prompt that `LLM.chat` would run. `chat_template` is Jinja, never a path."""
        options = ChatOptions(
            chat_template=chat_template,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            tools=tools,
            documents=documents,
            chat_template_kwargs=chat_template_kwargs,
        )
        is_quick = _are_plain(messages) and not (tools or documents or chat_template)
        text = await _run(not is_quick, self._front.prompts.render_chat, messages, options)
        return TokensPrompt(
            prompt_token_ids=await self.tokenize(text, add_special_tokens), prompt=text
        )

    async def tokenize(self, text: str, add_special_tokens: bool = True) -> list[int]:
        prompts = self._front.prompts
        is_long = len(prompts.check_text("prompt", text)) >= LONG_TEXT_CHARS
        return (await _run(is_long, prompts.encode, [text], add_special_tokens))[0]

    async def detokenize(self, token_ids: Sequence[int]) -> str:
        prompts = self._front.prompts
        ids = prompts.check_ids("tokens", token_ids)
        return await _run(len(ids) >= LONG_TEXT_CHARS, prompts.decode, ids)

    def get_tokenizer(self) -> Tokenizer:
        return self._front.prompts.tokenizer_for("get_tokenizer")

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """Each stream ends with the finish reason "abort". Unknown ids are ignored."""
        self._abort(self._front.tracker.find(request_id))

    async def check_health(self) -> None:
        """Raises EngineDeadError if the engine has stopped."""
        self._connect()
        if self._process.has_exited():
            self._process.stop()
            while self._failure is None:
                self._read_events()  # up to its last words
            raise EngineDeadError(self._failure)

    async def reset_prefix_cache(self) -> bool:
        """Returns False, and does nothing, while requests are running."""
        return bool(await self._ask(wire.ResetPrefixCache()))

    async def add_lora(self, lora_request: LoRARequest) -> bool:
        """Read and check an adapter now. Until it is removed, its files are not looked at again."""
        adapter = await self._adapter(lora_request, afresh=True)
        self._front.adapters.pinned[lora_request] = adapter
        return True

    async def remove_lora(self, lora_id: int) -> bool:
        """Undo `add_lora`. Open requests are not affected."""
        pinned = self._front.adapters.pinned
        removed = [
            pinned.pop(request) for request in list(pinned) if request.lora_int_id == lora_id
        ]
        return bool(removed)

    @property
    def num_open_requests(self) -> int:
        return len(self._wakers)

    def add_observer(self, observer: Observer) -> None:
        self._front.tracker.observers.append(observer)

    def shutdown(self) -> None:
        """End the engine process. Open streams raise EngineDeadError."""
        self._failure = self._failure or _SHUT_DOWN
        if self._process.loop_runs_elsewhere():
            self._process.stop()  # its loop sees the socket end, and does the rest
        else:
            self._fail(_SHUT_DOWN)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()

    def _connect(self) -> None:
        if self._failure is not None:
            raise EngineDeadError(self._failure)
        self._process.join_loop(self._read_events)

    def _open(self, request: Request) -> OutputStream:
        self._front.tracker.open(request)
        waker = self._wakers[request] = Waker()
        return OutputStream(request, waker, self._abort_one)

    async def _pool(self, job: PoolingJob[T]) -> list[T]:
        self._connect()
        with ExitStack() as cleanup:
            streams = [cleanup.enter_context(closing(self._open(r))) for r in job.requests]
            self._process.send(wire.Add([request.sequences[0] for request in job.requests]))
            for stream in streams:
                await anext(stream)
        return await _run(len(streams) > _FEW_OUTPUTS, job.outputs)

    async def _ask(self, question: wire.Command) -> Any:
        self._connect()
        self._answers.append(answer := asyncio.get_running_loop().create_future())
        self._process.send(question)
        return await answer

    async def _adapter(self, request: LoRARequest, afresh: bool = False) -> AdapterSpec:
        finder = self._front.adapters
        if not afresh and isinstance(request, LoRARequest) and request in finder.pinned:
            return finder.pinned[request]
        adapter = await asyncio.to_thread(finder.find, request)
        if adapter not in finder.accepted:
            finder.settle(adapter, await self._ask(wire.CheckAdapter(adapter)))
        self._connect()
        return adapter

    def _read_events(self) -> None:
        try:
            for event in self._process.receive():
                if isinstance(event, wire.Stepped):
                    self._record(event)
                elif isinstance(event, wire.Answer):
                    if not (answer := self._answers.popleft()).done():
                        answer.set_result(event.value)
                elif isinstance(event, wire.GrammarChecked):
                    self._grammar_checks.settle(event)
                elif isinstance(event, wire.Failed):
                    self._fail(event.message)
        except Exception as error:  # updates are lost, so streams would otherwise wait forever
            logger.exception("The engine's output could not be handled.")
            self._fail(f"The front end failed with {type(error).__name__}: {error}")

    def _record(self, step: wire.Stepped) -> None:
        self.stats = step.stats
        ready, stopped = self._front.tracker.record(step.updates, step.stats)
        if stopped:
            self._process.send(wire.Abort(stopped))
        for request in ready:
            (self._wakers.pop(request) if request.finished else self._wakers[request]).wake()

    def _abort_one(self, request: Request) -> None:
        self._abort([request])

    def _abort(self, requests: list[Request]) -> None:
        if sequence_ids := self._front.tracker.cut_short(requests):
            self._process.send(wire.Abort(sequence_ids))
        for request in requests:
            if waker := self._wakers.pop(request, None):
                waker.wake()

    def _fail(self, message: str) -> None:
        if self._failure is None:
            self._failure = message
            logger.error("%s", message)
        self._process.close()
        self._release.detach()
        wakers, self._wakers = self._wakers, {}
        for waker in wakers.values():
            waker.failure = self._failure
            waker.wake()
        self._grammar_checks.fail(self._failure)
        while self._answers:
            if not (answer := self._answers.popleft()).done():
                answer.set_exception(EngineDeadError(self._failure))
        self._front.tracker.cut_short(wakers, "abort" if self._failure == _SHUT_DOWN else "error")


async def _run(off_loop: bool, function: Callable[..., T], *args: Any) -> T:
    """Long work goes to a thread, so that other streams keep moving."""
    return await asyncio.to_thread(function, *args) if off_loop else function(*args)


def _are_plain(messages: Any) -> bool:
    """Whether these are a few messages of plain text, which render in well under a step."""
    return (
        isinstance(messages, list)
        and len(messages) <= _FEW_MESSAGES
        and all(isinstance(m, dict) and isinstance(m.get("content"), str) for m in messages)
        and not any(m.get("tool_calls") for m in messages)
    )


AsyncLLMEngine = AsyncLLM
