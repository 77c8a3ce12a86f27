"""The sequences of one request, `n` for each prompt, read piece by piece or whole."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from paceline.outputs import CompletionOutput, RequestOutput
from paceline.requests.request import POISON_REQUEST
from paceline.requests.stream import OutputStream
from paceline.sampling_params import SamplingParams
from paceline.server.beams import BeamStream
from paceline.server.errors import ApiError

T = TypeVar("T")


@dataclass(slots=True)
class Piece:
    """What is new in one sequence: a delta if the request streams, or else all of it."""

    index: int  # among all of the request's sequences
    is_first: bool
    request: RequestOutput
    output: CompletionOutput


class Generation:
    """Iterate once for its pieces. The token counts cover the pieces read so far."""

    def __init__(self, params: SamplingParams) -> None:
        self.params, self.n = params, params.n
        self.opened_at = time.monotonic()
        # These can leave a sample with no token to draw, or be refused by a logits processor.
        # The fault is then the request's, and a client must not retry it.
        risky = (params.structured_outputs, params.allowed_token_ids, params.extra_args)
        self._failure_status = 400 if any(risky) else 500
        self.streams: Sequence[OutputStream | BeamStream] = []  # one per prompt
        self.call_id = ""  # the reply's id, without a prefix such as "cmpl-"
        self.tenant: str | None = None  # names the API key that it came with
        self.cached_tokens = 0
        self.cached_block_size = 0  # 0 if prefixes are not cached
        self.completion_tokens = 0
        self._readers: list[asyncio.Task[None]] = []

    @property
    def prompt_tokens(self) -> int:
        return sum(len(stream.prompt_token_ids) for stream in self.streams)

    @property
    def newly_cached_tokens(self) -> int:
        """Those in the prompts' whole blocks that the prefix cache did not have."""
        if not (size := self.cached_block_size):
            return 0
        whole = sum(len(stream.prompt_token_ids) // size * size for stream in self.streams)
        return max(whole - self.cached_tokens, 0)

    async def __aiter__(self) -> AsyncIterator[Piece]:
        offsets = {stream.request_id: i * self.n for i, stream in enumerate(self.streams)}
        begun_prompts: set[int] = set()
        begun_sequences: set[int] = set()
        async for request in self.streams[0] if len(self.streams) == 1 else self._merged():
            offset = offsets[request.request_id]
            if offset not in begun_prompts:
                begun_prompts.add(offset)
                self.cached_tokens += request.num_cached_tokens
            for output in request.outputs:
                if output.finish_reason == "error":
                    status = 400 if output.stop_reason == POISON_REQUEST else self._failure_status
                    raise ApiError(status, f"Generation failed: {output.stop_reason}")
                index = offset + output.index
                self.completion_tokens += len(output.token_ids)
                yield Piece(index, index not in begun_sequences, request, output)
                begun_sequences.add(index)

    async def whole(self) -> list[Piece]:
        """One piece per sequence, in order. For requests that do not stream."""
        return sorted([piece async for piece in self], key=lambda piece: piece.index)

    def close(self) -> None:
        """Abort whatever has not finished."""
        for reader in self._readers:
            reader.cancel()
        for stream in self.streams:
            stream.close()

    async def _merged(self) -> AsyncIterator[RequestOutput]:
        # One slot, so that unread outputs stay in their streams, which merge them.
        queue: asyncio.Queue[RequestOutput | Exception | None] = asyncio.Queue(1)

        async def read(stream: OutputStream | BeamStream) -> None:
            try:
                async for output in stream:
                    await queue.put(output)
            except Exception as error:
                await queue.put(error)
            await queue.put(None)

        self._readers = [asyncio.create_task(read(stream)) for stream in self.streams]
        for _ in self.streams:
            while (item := await queue.get()) is not None:
                if isinstance(item, Exception):
                    raise item
                yield item


async def paced(items: Iterable[T]) -> list[T]:
    """Lets other streams move between items that are slow to make, as choices with logprobs are."""
    made = []
    for item in items:
        made.append(item)
        await asyncio.sleep(0)
    return made
