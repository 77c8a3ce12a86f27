"""OpenAI's embeddings, vLLM's scores and classes, and reranking as Jina and Cohere have it."""

import base64
import time
from collections.abc import Sequence
from functools import partial
from typing import Any, Literal

import numpy as np
from msgspec import UNSET, Struct, UnsetType

from paceline.exceptions import ValidationError
from paceline.outputs import LateChunkingMetadata, PoolingRequestOutput, ScoringRequestOutput
from paceline.pooling_params import LateChunkingParams, Padding, PoolingParams
from paceline.requests.front_end import wrong_task
from paceline.sampling_params import Side
from paceline.server import limits, unsupported
from paceline.server.call import Call
from paceline.server.encoding import LazyList
from paceline.server.errors import ApiError
from paceline.server.fields import Count, RequestId, TokenId, num_chars, read_prompts
from paceline.server.generation import paced
from paceline.server.route import Route
from paceline.server.turn import Messages, Turn, render_turn
from paceline.server.usage import Usage

Texts = str | list[str]
Vectors = Sequence[float | list[float]] | str  # one, a row for each token, or either in base64

_BYTE_ORDERS: dict[str, Any] = {"native": "=", "little": "<", "big": ">"}


class _PoolingRequest(Struct, kw_only=True):
    model: str | None = None
    truncate_prompt_tokens: int | None = None
    truncation_side: Side | None = None
    padding: Padding | None = None
    use_activation: bool | None = None
    priority: int = 0
    cache_salt: str | None = None
    request_id: RequestId | None = None

    def options(self, call: Call, field: str, **params: Any) -> dict[str, Any]:
        """For `AsyncLLM.embed`, `classify` and `score`."""
        for name in ("truncate_prompt_tokens", "truncation_side", "padding", "use_activation"):
            params[name] = getattr(self, name)
        options = {
            "pooling_params": PoolingParams(**params),
            "priority": call.priority(self.priority),
            "cache_salt": self.cache_salt,
        }
        if "token_embed" in call.service.engine.supported_tasks:
            options["reserve"] = partial(call.reserve_vectors, field)
        return options

    async def begin(self, call: Call, field: str, inputs: Sequence[object], length: int) -> None:
        """`length` is that of all the inputs, in characters. A pad token counts as one."""
        if self.padding == "max_length":
            length += len(inputs) * call.service.engine.info.max_model_len
        await call.begin_pooling(self.request_id, field, inputs, length)


class ClassifyRequest(_PoolingRequest, kw_only=True):
    """Give `input`, or `messages` with the chat options."""

    input: str | list[str | TokenId | list[TokenId]] | None = None
    messages: Messages | None = None
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool = False
    continue_final_message: bool = False
    add_special_tokens: bool | None = None  # by default for `input`, and not for `messages`

    async def pool(self, call: Call, task: str, **params: Any) -> list[PoolingRequestOutput[Any]]:
        if task not in (tasks := call.service.engine.supported_tasks):
            raise wrong_task(task, tasks)
        options = self.options(call, "input", **params)
        if (self.input is None) == (self.messages is None):
            raise ApiError(400, "Give either `input` or `messages`.", "input")
        if self.input is None:
            must_fit = self.truncate_prompt_tokens is None
            prompts: list[Any] = [await render_turn(call, Turn.of(self), must_fit=must_fit)]
        else:
            prompts = read_prompts("input", self.input)
        await self.begin(call, "input", prompts, sum(map(num_chars, prompts)))
        run = getattr(call.service.engine, task.removeprefix("token_"))
        outputs: list[PoolingRequestOutput[Any]] = await run(
            prompts, add_special_tokens=self.add_special_tokens is not False, **options
        )
        return outputs


class _VectorRequest(ClassifyRequest, kw_only=True):
    encoding_format: Literal["float", "base64"] = "float"
    embed_dtype: Literal["float32", "float16"] = "float32"  # these two are for base64
    endianness: Literal["native", "little", "big"] = "native"
    dimensions: Count | None = None
    prompt_name: str | None = None

    async def encoded(
        self, call: Call, task: str, **params: Any
    ) -> tuple[list[Vectors], list[PoolingRequestOutput[Any]]]:
        outputs = await self.pool(
            call, task, dimensions=self.dimensions, prompt_name=self.prompt_name, **params
        )
        values = (o.outputs.probs if task == "classify" else o.outputs.data for o in outputs)
        return await paced(map(self._encode, values)), outputs

    def _encode(self, values: list[float] | np.ndarray) -> Vectors:
        if self.encoding_format == "float":
            if isinstance(values, list):
                return values
            return LazyList(range(len(values)), lambda row: values[row].tolist())
        dtype = np.dtype(self.embed_dtype).newbyteorder(_BYTE_ORDERS[self.endianness])
        return base64.b64encode(np.array(values, dtype).tobytes()).decode()


class LateChunking(Struct):
    chunk_size: Count


class EmbeddingRequest(_VectorRequest, kw_only=True):
    late_chunking_params: LateChunking | None = None


class PoolRequest(_VectorRequest, kw_only=True):
    task: Literal["embed", "token_embed", "classify"] | None = None  # None is the model's own


class ScoreRequest(_PoolingRequest, kw_only=True):
    """Takes `queries` and `documents`, or the same under one of their other names."""

    queries: Texts | None = None
    documents: Texts | None = None
    items: Texts | None = None
    text_1: Texts | None = None
    text_2: Texts | None = None
    data_1: Texts | None = None
    data_2: Texts | None = None

    def field_among(self, *names: str) -> str:
        given = [name for name in names if getattr(self, name) is not None]
        if len(given) != 1:
            choices = ", ".join(f"`{name}`" for name in names)
            raise ApiError(400, f"Give exactly one of {choices}.", (given or names[:1])[-1])
        return given[0]


class RerankDocument(Struct):
    text: str
    multi_modal: None = None


class RerankRequest(_PoolingRequest, kw_only=True):
    query: str
    documents: list[str | RerankDocument]
    top_n: Count = 0  # 0 is all
    return_documents: bool = True


class RerankUsage(Struct):
    prompt_tokens: int
    total_tokens: int


class Embedding(Struct, tag_field="object", tag="embedding"):
    index: int
    embedding: Vectors
    late_chunking: LateChunkingMetadata | UnsetType = UNSET


class EmbeddingList(Struct, tag_field="object", tag="list"):
    id: str
    created: int
    model: str
    data: list[Embedding]
    usage: Usage


class Pooled(Struct, tag_field="object", tag="pooling"):
    index: int
    data: Vectors


class PooledList(Struct, tag_field="object", tag="list"):
    id: str
    created: int
    model: str
    data: list[Pooled]
    usage: Usage


class Classification(Struct):
    index: int
    label: str
    probs: list[float]
    num_classes: int


class ClassificationList(Struct, tag_field="object", tag="list"):
    id: str
    created: int
    model: str
    data: list[Classification]
    usage: Usage


class Score(Struct, tag_field="object", tag="score"):
    index: int
    score: float


class ScoreList(Struct, tag_field="object", tag="list"):
    id: str
    created: int
    model: str
    data: list[Score]
    usage: Usage


class RerankResult(Struct, omit_defaults=True):
    index: int
    relevance_score: float
    document: RerankDocument | None = None


class Reranking(Struct):
    id: str
    model: str
    results: list[RerankResult]
    usage: RerankUsage


async def create_embeddings(call: Call, request: EmbeddingRequest) -> EmbeddingList:
    task, asked = call.service.engine.supported_tasks[0], request.late_chunking_params
    if task == "token_embed" and request.encoding_format != "float":
        message = "This model gives a matrix, which base64 would flatten. Ask for 'float'."
        raise ApiError(400, message, "encoding_format")
    if asked and request.messages is not None:
        raise ApiError(400, "Late chunking needs plain text in `input`.", "messages")
    chunking = LateChunkingParams(asked.chunk_size) if asked else None
    vectors, outputs = await request.encoded(call, task, late_chunking_params=chunking)
    data = [Embedding(i, vectors[i], one.late_chunking or UNSET) for i, one in enumerate(outputs)]
    usage = _usage(outputs)
    return EmbeddingList(f"embd-{call.id}", int(time.time()), call.model_name, data, usage)


async def classify(call: Call, request: ClassifyRequest) -> ClassificationList:
    outputs = await request.pool(call, "classify")
    rows, usage = [output.outputs.probs for output in outputs], _usage(outputs)
    labels = call.service.engine.labels
    data = [
        Classification(index, labels[probs.index(max(probs))], probs, len(probs))
        for index, probs in enumerate(rows)
    ]
    return ClassificationList(f"classify-{call.id}", int(time.time()), call.model_name, data, usage)


async def pool(call: Call, request: PoolRequest) -> PooledList:
    task = request.task or call.service.engine.supported_tasks[0]
    vectors, outputs = await request.encoded(call, task)
    data, usage = [Pooled(*item) for item in enumerate(vectors)], _usage(outputs)
    return PooledList(f"pool-{call.id}", int(time.time()), call.model_name, data, usage)


async def score(call: Call, request: ScoreRequest) -> ScoreList:
    first = request.field_among("queries", "text_1", "data_1")
    second = request.field_among("documents", "items", "text_2", "data_2")
    sides = [getattr(request, name) for name in (first, second)]
    queries, documents = ([side] if isinstance(side, str) else side for side in sides)
    outputs = await _score(call, request, queries, documents, (first, second))
    data = [Score(index, output.outputs.score) for index, output in enumerate(outputs)]
    return ScoreList(f"score-{call.id}", int(time.time()), call.model_name, data, _usage(outputs))


async def rerank(call: Call, request: RerankRequest) -> Reranking:
    if request.top_n < 0:
        raise ApiError(400, "`top_n` must be positive, or 0 for all documents.", "top_n")
    texts = [item if isinstance(item, str) else item.text for item in request.documents]
    outputs = await _score(call, request, [request.query], texts, ("query", "documents"))
    results = [
        RerankResult(i, o.outputs.score, RerankDocument(text) if request.return_documents else None)
        for i, (o, text) in enumerate(zip(outputs, texts, strict=True))
    ]
    results.sort(key=lambda result: -result.relevance_score)
    best = results[: request.top_n or None]
    count = _usage(outputs).prompt_tokens
    return Reranking(f"rerank-{call.id}", call.model_name, best, RerankUsage(count, count))


async def _score(
    call: Call,
    request: _PoolingRequest,
    queries: list[str],
    documents: list[str],
    fields: tuple[str, str],
) -> list[ScoringRequestOutput]:
    query_chars = sum(map(len, queries)) * (len(documents) if len(queries) == 1 else 1)
    if query_chars > limits.MAX_BODY_BYTES:
        problem = f"The query, once for each document, is over {limits.MAX_BODY_BYTES:,} characters"
        raise ApiError(400, f"{problem}. Shorten it, or send fewer documents.", fields[0])
    all_chars = query_chars + sum(map(len, documents))
    await request.begin(call, fields[1], documents, all_chars)
    try:
        return await call.service.engine.score(
            queries, documents, **request.options(call, fields[1])
        )
    except ValidationError as error:
        names = {"queries": fields[0], "documents": fields[1], "prompt": fields[1]}
        error.parameter = names.get(error.parameter or "", error.parameter)
        raise


def _usage(outputs: Sequence[PoolingRequestOutput[Any]]) -> Usage:
    count = sum(len(output.prompt_token_ids) for output in outputs)
    return Usage(count, 0, count)


ROUTES = [
    Route(
        "POST",
        "/v1/embeddings",
        "Embed texts or token ids.",
        create_embeddings,
        request=EmbeddingRequest,
        response=EmbeddingList,
        refusals=unsupported.EMBEDDINGS,
        our_names={"prompt": "input"},
        task="embed",
    ),
    Route(
        "POST",
        "/classify",
        "Give the probability of each of the model's labels.",
        classify,
        request=ClassifyRequest,
        response=ClassificationList,
        refusals=unsupported.EMBEDDINGS,
        our_names={"prompt": "input"},
        task="classify",
    ),
    Route(
        "POST",
        "/pooling",
        "Embed or classify, whichever the model does.",
        pool,
        request=PoolRequest,
        response=PooledList,
        refusals=unsupported.EMBEDDINGS,
        our_names={"prompt": "input"},
        task="pool",
    ),
    *(
        Route(
            "POST",
            path,
            "Score pairs of texts.",
            score,
            request=ScoreRequest,
            response=ScoreList,
            refusals=unsupported.SCORES,
            task="score",
        )
        for path in ("/score", "/v1/score")
    ),
    *(
        Route(
            "POST",
            path,
            "Order documents by their relevance to a query.",
            rerank,
            request=RerankRequest,
            response=Reranking,
            refusals=unsupported.SCORES,
            task="score",
        )
        for path in ("/rerank", "/v1/rerank", "/v2/rerank")
    ),
]
