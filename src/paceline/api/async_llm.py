"""`AsyncLLM`: streaming generation on an event loop, with each engine in its own process."""

import asyncio
import io
import os
import weakref
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from typing import Any, Literal, Self, TypeVar

from paceline import checks
from paceline.api.training import AsyncTrainerCalls
from paceline.compat.model_config import ModelConfig
from paceline.config import EngineArgs
from paceline.inputs import PromptType, TokensPrompt
from paceline.lora.request import LoRARequest
from paceline.media.sources import Fetcher
from paceline.messages import AdapterSpec, EngineStats
from paceline.outputs import (
    ClassificationRequestOutput,
    PoolingRequestOutput,
    RequestOutput,
    ScoringRequestOutput,
)
from paceline.pooling_params import PoolingParams
from paceline.replicas import wire
from paceline.replicas.engine_process import Spares
from paceline.replicas.grammar_checks import GrammarChecks
from paceline.replicas.replica import ReplicaStatus
from paceline.replicas.replica_set import ReplicaSet
from paceline.replicas.sleep import check_sleep, check_tags
from paceline.requests.admission import MAX_REQUEST_ID_CHARS, check_fan_out
from paceline.requests.front_end import FrontEnd, ModelText, checked_copy
from paceline.requests.observer import Observer
from paceline.requests.pooling import PoolingJob, PoolingOptions
from paceline.requests.prompts import ChatOptions
from paceline.requests.request import Request
from paceline.requests.stream import OutputStream
from paceline.sampling_params import SamplingParams
from paceline.text.reply.reasoning import ReasoningMarkers
from paceline.text.tokenizer import LONG_TEXT_CHARS, Tokenizer
from paceline.transcripts import Transcript
from paceline.worker.rpc import portable_call, portable_name

T = TypeVar("T")
# Awaited with the number of vectors that a call will make, before any of it is queued.
Reserve = Callable[[int], Awaitable[None]]
_FEW_MESSAGES = 8
_FEW_OUTPUTS = 32


class AsyncLLM(AsyncTrainerCalls):
    """Use it from one event loop at a time. Only `shutdown` may be called from elsewhere."""

    def __init__(
        self, engine_args: EngineArgs, *, spares: Spares | None = None, label: str = ""
    ) -> None:
        """Blocks until the engine is ready. It needs no running loop.

        A server of several models gives `spares`, and a `label` for lines in the log.
        """
        self.args = checked_copy(engine_args)
        self._replica_set = replica_set = ReplicaSet(self.args, spares, label)
        try:
            replica_set.launch()
            self._text = model = ModelText.load(self.args)  # while the children import torch
            self.info = replica_set.wait_until_ready()
            self._front = FrontEnd(self.args, model, self.info, label)
        except BaseException:
            replica_set.shutdown(grace_s=0)
            raise
        self._finalizer = weakref.finalize(self, replica_set.shutdown, is_finalizer=True)
        replica_set.tracker = self._front.tracker
        self.vocab_size = model.vocab_size
        self.pooled_size = model.pooling.size if model.pooling else 0
        self.labels = model.pooling.labels if model.pooling else ()
        self.eos_token_ids = model.eos_token_ids
        pools = model.pooling is not None
        self.model_config = ModelConfig(self.args, model.config.fields, self.info, pools)
        self.tokenizer = model.tokenizer
        self.default_sampling_params = model.generation.sampling_defaults
        self.media = self._front.media
        self.supported_tasks = self._front.tasks
        self._grammar_checks = GrammarChecks(replica_set.ask)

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
        data_parallel_rank: int | None = None,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Closing or cancelling the iterator aborts the request."""
        stream = await self.add_request(
            request_id,
            prompt,
            sampling_params,
            lora_request=lora_request,
            priority=priority,
            data_parallel_rank=data_parallel_rank,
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
        data_parallel_rank: int | None = None,
        add_special_tokens: bool = True,
        strict_length: bool = False,
        reasoning: ReasoningMarkers | None = None,
    ) -> OutputStream:
        """Queue a request, or raise ValidationError and queue nothing.

        A `max_tokens` past the context is cut to fit, or with `strict_length` refused.
        `reasoning` has this request's markers, in place of those in the engine's options.
        `data_parallel_rank` names a replica, in place of the router's choice.
        """
        requests = await self.admit(
            {checks.short_text("request_id", request_id, MAX_REQUEST_ID_CHARS): prompt},
            params,
            lora_request=lora_request,
            priority=priority,
            add_special_tokens=add_special_tokens,
            strict_length=strict_length,
            reasoning=reasoning,
        )
        return self.submit(requests, data_parallel_rank)[0]

    async def admit(
        self,
        prompts: Mapping[str, PromptType],
        params: SamplingParams,
        *,
        lora_request: LoRARequest | None = None,
        priority: int = 0,
        add_special_tokens: bool = True,
        strict_length: bool = False,
        reasoning: ReasoningMarkers | None = None,
    ) -> list[Request]:
        """The first half of `add_request`, for prompts by request id. It queues nothing.

        The prompts share one copy of the settings, and count toward the limits together.
        """
        self._replica_set.require_awake()
        front = self._front
        front.require("generate")
        checked = front.admission.check_params(params, len(prompts))
        must_fit = checked.params.truncate_prompt_tokens is None
        requests: list[Request] = []
        num_tokens = 0
        for request_id, prompt in prompts.items():
            if requests:
                await asyncio.sleep(0)  # a long list of prompts must not hold up other streams
            read = front.prompts.read(prompt)
            if read.multi_modal_data is not None:
                await front.media.load(read, add_special_tokens)
            elif read.token_ids is None:
                is_long = len(text := read.text or "") >= LONG_TEXT_CHARS
                if is_long and must_fit:
                    await asyncio.to_thread(front.prompts.refuse_overlong, text)
                await _run(is_long, front.prompts.tokenize, [read], add_special_tokens)
            request = front.admission.admit(
                request_id,
                read,
                checked,
                priority=priority,
                strict_length=strict_length,
                markers=reasoning,
            )
            requests.append(request)
            num_tokens += len(request.prompt_token_ids)
            check_fan_out(checked.params.n, num_tokens)
        if lora_request is not None:
            adapter = await self._adapter(lora_request)
            for request in requests:
                request.use_adapter(lora_request, adapter)
        if checked.grammar is not None:
            await self._grammar_checks.check(checked.grammar)
        return requests

    def submit(self, requests: Sequence[Request], rank: int | None = None) -> list[OutputStream]:
        """The second half: queue admitted requests. `rank` names a replica."""
        last = sum(replica.info.num_replicas for replica in self._replica_set.replicas) - 1
        if rank is not None and not (checks.is_integer(rank) and 0 <= rank <= last):
            raise checks.wrong("data_parallel_rank", f"an integer from 0 to {last}", rank)
        wakers = self._replica_set.submit(requests, rank)
        return [OutputStream(*pair, self._abort) for pair in zip(requests, wakers, strict=True)]

    async def embed(
        self,
        prompts: Sequence[PromptType],
        *,
        pooling_params: PoolingParams | None = None,
        add_special_tokens: bool = True,
        priority: int = 0,
        cache_salt: str | None = None,
        reserve: Reserve | None = None,
    ) -> list[PoolingRequestOutput[Any]]:
        """As `LLM.embed`, for a list of prompts. Cancelling the call aborts them."""
        admit = self._front.pooling_for("embed").embed
        options = PoolingOptions(
            add_special_tokens=add_special_tokens, priority=priority, cache_salt=cache_salt
        )
        return await self._pool_each(admit, prompts, pooling_params, options, reserve)

    async def classify(
        self,
        prompts: Sequence[PromptType],
        *,
        pooling_params: PoolingParams | None = None,
        add_special_tokens: bool = True,
        priority: int = 0,
        cache_salt: str | None = None,
    ) -> list[ClassificationRequestOutput]:
        """As `LLM.classify`, for a list of prompts. Cancelling the call aborts them."""
        admit = self._front.pooling_for("classify").classify
        options = PoolingOptions(
            add_special_tokens=add_special_tokens, priority=priority, cache_salt=cache_salt
        )
        return await self._pool_each(admit, prompts, pooling_params, options)

    async def score(
        self,
        data_1: str | Sequence[str],
        data_2: str | Sequence[str],
        *,
        pooling_params: PoolingParams | None = None,
        priority: int = 0,
        cache_salt: str | None = None,
        reserve: Reserve | None = None,
    ) -> list[ScoringRequestOutput]:
        """As `LLM.score`. Cancelling the call aborts its pairs."""
        admit = self._front.pooling_for("score").score
        options = PoolingOptions(priority=priority, cache_salt=cache_salt)
        return await self._pool(
            await asyncio.to_thread(admit, data_1, data_2, pooling_params, options), reserve
        )

    async def transcribe(
        self,
        file: str | os.PathLike[str] | bytes,
        *,
        task: Literal["transcribe", "translate"] = "transcribe",
        language: str | None = None,
        prompt: str = "",
        timestamps: bool = False,
        temperature: float = 0.0,
    ) -> Transcript:
        """A recording of any length, from a path or a file's bytes. It needs a Whisper model."""
        from paceline.api.transcription import Transcription, TranscriptionOptions  # with NumPy

        if not isinstance(file, str | os.PathLike | bytes):
            raise checks.wrong("file", "a path or a file's bytes", file)
        options = TranscriptionOptions(
            task=task,
            language=language,
            prompt=prompt,
            timestamps=timestamps,
            temperature=temperature,
        )
        with io.BytesIO(file) if isinstance(file, bytes) else open(file, "rb") as opened:
            job = Transcription(self, opened, getattr(opened, "name", "audio"), options)
            await job.check()
            return await job.whole()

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
        mm_processor_kwargs: dict[str, Any] | None = None,
        add_special_tokens: bool = False,
        must_fit: bool = False,
        fetcher: Fetcher | None = None,
    ) -> TokensPrompt:
        """The prompt that `LLM.chat` would run. `chat_template` is Jinja, never a path.

        With `must_fit`, text that is far past the context is refused before it is tokenized.
        Images and video are fetched, by `fetcher` if calls share one, but not decoded yet.
        """
        options = ChatOptions(
            chat_template=chat_template,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            tools=tools,
            documents=documents,
            chat_template_kwargs=chat_template_kwargs,
            mm_processor_kwargs=mm_processor_kwargs,
        )
        is_quick = _are_plain(messages) and not (tools or documents or chat_template)
        rendered = await _run(not is_quick, self.media.render_chat, messages, options)
        if rendered["multi_modal_data"]:
            read, fetcher = self._front.prompts.read(rendered), fetcher or self.media.fetcher()
            placed = await self.media.place(read, add_special_tokens, must_fit, fetcher)
            ids, text = read.token_ids or [], read.text or ""
            return TokensPrompt(prompt_token_ids=ids, prompt=text, multi_modal_data=placed)
        text = rendered["prompt"]
        if must_fit and len(text) >= LONG_TEXT_CHARS:
            await asyncio.to_thread(self._front.prompts.refuse_overlong, text)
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
        self._replica_set.abort(self._front.tracker.find(request_id))

    async def check_health(self) -> None:
        """Raises EngineDeadError if the engine has stopped for good. See also `replicas`."""
        self._replica_set.connect()
        for replica in self._replica_set.replicas:
            replica.notice_exit()
        self._replica_set.connect()

    async def reset_prefix_cache(
        self, reset_running_requests: bool = False, reset_connector: bool = False
    ) -> bool:
        """Returns False while requests are running, unless those are to be computed again."""
        return await self._replica_set.reset_prefix_cache(reset_running_requests)

    async def sleep(self, level: int = 1, mode: Literal["abort", "wait", "keep"] = "abort") -> None:
        """Free the device. Open requests are aborted, finished first, or kept to go on."""
        check_sleep(level, mode, ("abort", "wait", "keep"))
        await self._replica_set.fall_asleep(level, mode)

    async def wake_up(self, tags: Sequence[str] | None = None) -> None:
        """It serves again once both tags have been named. If waking fails, it stays asleep."""
        check_tags(tags)
        await self._replica_set.wake_up(tags, self._text)

    async def unload(self) -> None:
        """End the engine's processes once its requests have ended. The tokenizer stays usable."""
        await self._replica_set.unload()

    async def reload(self) -> None:
        """After `unload`, load the model's files again. If that fails, it stays unloaded."""
        await self._replica_set.reload(self._text)

    async def is_sleeping(self) -> bool:
        return bool(self.sleep_level)

    async def collective_rpc(
        self,
        method: str | Callable[..., Any],
        timeout: float | None = None,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        read_only: bool = False,
    ) -> list[Any]:
        """As `LLM.collective_rpc`, replica by replica. Arguments and results are plain data."""
        name = portable_name(method)
        call = wire.CallWorkers(name, timeout, list(args), dict(kwargs or {}), bool(read_only))
        return await self._replica_set.call_workers(portable_call(call))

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
        return len(self._replica_set.wakers)

    @property
    def stats(self) -> EngineStats:
        """The sum over the replicas. Counters go on across restarts."""
        return sum((replica.stats for replica in self._replica_set.replicas), EngineStats())

    @property
    def replicas(self) -> list[ReplicaStatus]:
        return [replica.status() for replica in self._replica_set.replicas]

    @property
    def sleep_level(self) -> int:
        """0 while awake."""
        return self._replica_set.sleep.level

    def add_observer(self, observer: Observer) -> None:
        self._front.tracker.observers.append(observer)

    def shutdown(self) -> None:
        """End the engine processes. Open streams raise EngineDeadError."""
        self._replica_set.shutdown()
        self._finalizer.detach()  # through an observer, it could keep this object alive

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()

    def _abort(self, request: Request) -> None:
        """A stream holds this method, and so keeps the engine alive."""
        self._replica_set.abort([request])

    async def _pool_each(
        self,
        admit: Callable[..., PoolingJob[T]],
        prompts: Any,
        params: Any,
        options: PoolingOptions,
        reserve: Reserve | None = None,
    ) -> list[T]:
        if not isinstance(prompts, list | tuple):
            raise checks.wrong("prompts", "a list of prompts", prompts)
        each = [params] * len(prompts)
        return await self._pool(await asyncio.to_thread(admit, prompts, each, options), reserve)

    async def _pool(self, job: PoolingJob[T], reserve: Reserve | None) -> list[T]:
        num_vectors = sum(request.num_vectors for request in job.requests)
        if reserve is not None:
            await reserve(num_vectors)
        with ExitStack() as cleanup:
            streams = [cleanup.enter_context(closing(s)) for s in self.submit(job.requests)]
            for stream in streams:
                if (await anext(stream)).outputs[0].finish_reason == "abort":
                    self._replica_set.require_awake()
        return await _run(num_vectors > _FEW_OUTPUTS, job.outputs)

    async def _adapter(self, request: LoRARequest, afresh: bool = False) -> AdapterSpec:
        finder = self._front.adapters
        if not afresh and isinstance(request, LoRARequest) and request in finder.pinned:
            return finder.pinned[request]
        adapter = await asyncio.to_thread(finder.find, request, afresh)
        if adapter not in finder.accepted:
            finder.note_check(adapter, await self._replica_set.ask(wire.CheckAdapter(adapter)))
        self._replica_set.connect()
        return adapter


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
