"""One request while it is answered: the path from any API family to the engine."""

import asyncio
import logging
import re
import uuid
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property
from typing import Any
from urllib.parse import parse_qs

from paceline import checks
from paceline.console.units import format_bytes
from paceline.exceptions import PromptTooLongError, ValidationError
from paceline.inputs import TextPrompt, TokensPrompt
from paceline.lora.request import LoRARequest
from paceline.media.limits import MAX_FETCHED_BYTES
from paceline.media.sources import Fetcher
from paceline.requests.media import PlacedMedia
from paceline.requests.memory import MemoryBudget
from paceline.requests.request import Request
from paceline.sampling_params import RequestOutputKind, SamplingParams
from paceline.server import footprint, limits
from paceline.server.beams import BeamStream, beam_params, check_beam_settings
from paceline.server.body import decode_object
from paceline.server.constraints import Constraint
from paceline.server.errors import ApiError
from paceline.server.fields import GenerationRequest
from paceline.server.forms import decode_form
from paceline.server.generation import Generation
from paceline.server.models import Needs, ServedModels
from paceline.server.service import Service
from paceline.text.reply import ReasoningMarkers

logger = logging.getLogger(__name__)

_FEWER_INPUTS = "Send fewer inputs at a time."
_PRIORITY_HEADER = "X-Vllm-Priority"
_RANK_HEADER = "X-data-parallel-rank"


class Call:
    """It holds the request's model, memory and place in the queue. Closing it aborts its work."""

    service: Service  # once `use` has found it

    def __init__(
        self,
        models: ServedModels,
        path_params: Mapping[str, str] | None = None,
        request_id: str | None = None,
        query: bytes = b"",
        headers: Mapping[str, str] | None = None,
        *,
        tenant: str | None = None,
    ) -> None:
        self.models = models
        self.tenant = tenant  # names the API key, if the server has any
        self.path_params = path_params or {}
        self.id = (request_id or uuid.uuid4().hex)[: limits.MAX_REQUEST_ID_CHARS]
        self.adapter: LoRARequest | None = None  # what the request's `model` names
        self.body: dict[str, Any] = {}  # before it is parsed as a route's request
        self.failure: ApiError | None = None  # what the client was told, if it failed
        self._query = query
        self._headers = headers or {}  # which match names in any case
        self.echoed_chars = 0  # of the prompts, that each sample's reply repeats
        self._generation: Generation | None = None
        self._reservations = ExitStack()
        self._files = self._reservations.enter_context(ExitStack())  # fetched, until decoded

    async def use(self, name: str | None, needs: Needs = "engine") -> None:
        """Find the model or adapter of this name, which may have to load. Closing lets it go."""
        model = self.models.find(name)
        self._reservations.callback(await self.models.hold(model, needs))
        assert model.service is not None
        self.service = model.service
        self.adapter = self.service.find_model(name)

    async def read_body(self, data: bytes | bytearray) -> dict[str, Any]:
        """Parse JSON once there is memory for it. The largest bodies are answered one at a time."""
        return await self._read(data, self.models.memory.body)

    async def read_form(self, data: bytearray) -> dict[str, Any]:
        """The same for a form, whose files are kept as they are."""
        budget = self.models.memory.body
        needed = min(footprint.form_bytes(data), budget.largest)
        self._reservations.callback(await budget.reserve(needed))
        return await asyncio.to_thread(decode_form, data, self._headers.get("content-type", ""))

    async def read_stored(self, data: bytes) -> dict[str, Any]:
        """The same for JSON that the body names. A call may do this once."""
        return await self._read(data, self.models.memory.recall)

    async def _read(self, data: bytes | bytearray, budget: MemoryBudget) -> dict[str, Any]:
        needed = min(footprint.body_bytes(data), budget.largest)
        self._reservations.callback(await budget.reserve(needed))
        return decode_object(data)

    @cached_property
    def fetcher(self) -> Fetcher:
        """For the files that the request names. It reserves the most that they may hold."""
        budget = self.models.memory.files

        async def reserve() -> None:
            self._files.callback(await budget.reserve(min(MAX_FETCHED_BYTES, budget.largest)))

        fetcher = self.service.engine.media.fetcher(reserve)
        self._files.callback(fetcher.clear)
        return fetcher

    async def decode_media(self, placed: PlacedMedia, cache_salt: str | None) -> None:
        """Once there is memory for the pixels, which stay until the call closes."""
        needed, budget = footprint.media_bytes(placed), self.models.memory.pixels
        if needed > budget.largest:
            raise PromptTooLongError(
                f"The prompt's media could take {format_bytes(needed)} of the server's memory, and "
                f"one request's may take {format_bytes(budget.largest)}. Send fewer or smaller.",
                parameter="prompt",
            )
        self._reservations.callback(await budget.reserve(needed))
        await self.service.engine.media.decode(placed, cache_salt)
        self._files.close()

    def query_values(self, name: str) -> list[str]:
        return parse_qs(self._query.decode("latin-1"), keep_blank_values=True).get(name, [])

    def query(self, name: str, default: str) -> str:
        """If the parameter is repeated, the last value counts."""
        return [default, *self.query_values(name)][-1]

    def query_flag(self, name: str, default: bool) -> bool:
        text = self.query(name, str(default)).lower()
        return checks.choice(name, text, ("true", "false", "1", "0")) in ("true", "1")

    def priority(self, in_body: int) -> int:
        """The header wins, so that a gateway can set it."""
        if (text := self._headers.get(_PRIORITY_HEADER)) is None:
            return in_body
        if not re.fullmatch(r"[+-]?[0-9]{1,19}", text):
            raise checks.wrong(_PRIORITY_HEADER, "an integer", text)
        return int(text)

    @property
    def model_name(self) -> str:
        return self.adapter.lora_name if self.adapter else self.service.model_name

    async def generate(
        self,
        request: GenerationRequest,
        prompts: Sequence[TextPrompt | TokensPrompt],
        sampling: dict[str, Any],
        *,
        add_special_tokens: bool = True,
        default_max_tokens: int | None = None,
        reasoning: ReasoningMarkers | None = None,
        admitted: list[Request] | None = None,
    ) -> Generation:
        """Queue the prompts, or none of them. `sampling` is what `Sampling.sampling` gives.

        `reasoning` is for conversations. A raw prompt has the markers of the engine's options.
        With `admitted`, the requests are put into that list, and nothing is queued.
        """
        self.id = request.request_id or self.id
        constraint: Constraint | None = sampling.get("structured_outputs")
        kind = RequestOutputKind.DELTA if request.stream else RequestOutputKind.FINAL_ONLY
        settings = {
            "max_tokens": default_max_tokens,
            **self.service.engine.default_sampling_params,
            **sampling,
            "structured_outputs": constraint.params if constraint else None,
        }
        is_beam_search = "length_penalty" in sampling  # no other request has that key
        try:
            if is_beam_search:
                self.service.tokenizer("use_beam_search")
                check_beam_settings(sampling)
            same = {name: value for name, value in settings.items() if name != "length_penalty"}
            same |= {"temperature": 1.0} if is_beam_search else {}  # at 0, `n` would have to be 1
            generation, requests = await self._admit(
                request,
                prompts,
                SamplingParams(**same, output_kind=kind, flat_logprobs=True),
                add_special_tokens=add_special_tokens,
                strict_length="max_tokens" in sampling,
                reasoning=reasoning,
            )
            engine, rank = self.service.engine, as_integer(self._headers.get(_RANK_HEADER))
            if admitted is not None:
                admitted += requests
            elif is_beam_search:
                generation.streams = [
                    BeamStream(engine, one, beam_params(one, settings), rank) for one in requests
                ]
            else:
                generation.streams = engine.submit(requests, rank)
            return generation
        except ValidationError as error:
            self._end_generation()
            raise (constraint.blamed_for(error) if constraint else error) from None

    async def _admit(
        self,
        request: GenerationRequest,
        prompts: Sequence[TextPrompt | TokensPrompt],
        params: SamplingParams,
        **options: Any,
    ) -> tuple[Generation, list[Request]]:
        service, engine = self.service, self.service.engine
        generation = self._generation = service.open(len(prompts), params)
        generation.call_id, generation.tenant = self.id, self.tenant
        if engine.args.enable_prefix_caching:
            generation.cached_block_size = engine.info.block_size
        for prompt in prompts:
            if service.args.enable_log_requests:
                shown = prompt.get("prompt") or prompt.get("prompt_token_ids")
                logger.info(
                    "Request %r: %.*r, %r", self.id, service.args.max_log_len, shown, params
                )
            if request.cache_salt is not None:
                prompt["cache_salt"] = request.cache_salt
        named = {uuid.uuid4().hex: prompt for prompt in prompts}  # clients' own ids may repeat
        requests = await engine.admit(
            named,
            params,
            lora_request=self.adapter,
            priority=self.priority(request.priority),
            **options,
        )
        footprint.check_prompt_scores(requests)
        await self.reserve_reply(
            footprint.generation_bytes(requests, params, self.echoed_chars),
            "max_tokens",
            "Set a lower `max_tokens`, or ask for fewer prompts, samples or logprobs.",
        )
        return generation, requests

    async def begin_pooling(
        self, request_id: str | None, field: str, inputs: Sequence[object], num_chars: int
    ) -> None:
        self.id = request_id or self.id
        self.take_places(field, inputs)
        needed = footprint.pooling_bytes(len(inputs), num_chars, self.service.engine.pooled_size)
        self.check_reply_size(needed, field, _FEWER_INPUTS)
        if "token_embed" not in self.service.engine.supported_tasks:  # see `reserve_vectors`
            await self.reserve_reply(needed, field, _FEWER_INPUTS)

    async def reserve_vectors(self, field: str, count: int) -> None:
        """With a vector for each token, a reply's size is known only after tokenizing."""
        needed = footprint.token_vector_bytes(count, self.service.engine.pooled_size)
        await self.reserve_reply(needed, field, "Send fewer or shorter inputs.")

    def take_places(self, field: str, inputs: Sequence[object]) -> None:
        """Take the inputs' places in the queue. They count as sequences until the call closes."""
        self._generation = self.service.open(len(inputs), SamplingParams(), field)
        if self.service.args.enable_log_requests:
            logger.info("Request %r: %.*r", self.id, self.service.args.max_log_len, inputs)

    async def reserve_reply(self, num_bytes: int, field: str, cure: str) -> None:
        self.check_reply_size(num_bytes, field, cure)
        self._reservations.callback(await self.models.memory.reply.reserve(num_bytes))

    def check_reply_size(self, num_bytes: int, field: str, cure: str) -> None:
        budget = self.models.memory.reply
        if num_bytes > budget.largest:
            raise ValidationError(
                f"The reply could take {format_bytes(num_bytes)} of the server's memory, and one "
                f"request may take {format_bytes(budget.largest)}. {cure}",
                parameter=field,
            )

    def detach(self) -> "Call":
        """Hand what was started to a new call, which outlives this one."""
        heir = Call(self.models, request_id=self.id, headers=self._headers, tenant=self.tenant)
        heir.service, heir.adapter = self.service, self.adapter
        heir._generation, self._generation = self._generation, None
        heir._reservations = self._reservations.pop_all()
        return heir

    def close(self) -> None:
        generation, tracer = self._generation, self.models.tracer
        self._end_generation()
        self._reservations.close()
        if tracer is not None and generation is not None:
            tracer.record(generation, self.id, self.model_name, self._headers, self.failure)

    def _end_generation(self) -> None:
        if self._generation is not None:
            self.service.close(self._generation)
            self._generation = None


def as_integer(text: str | None) -> Any:
    """Other text is passed on, for the engine to refuse in its own words."""
    return int(text) if text and text.isdecimal() and len(text) < 10 else text
