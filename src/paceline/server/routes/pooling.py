"""OpenAI's embeddings, vLLM's scores, and reranking as Jina and Cohere have it."""

import base64
import struct
import time
from collections.abc import Sequence
from typing import Any, Literal

from msgspec import Struct

from paceline.exceptions import ValidationError
from paceline.outputs import PoolingRequestOutput, ScoringRequestOutput
from paceline.pooling_params import Padding, PoolingParams
from paceline.sampling_params import Side
from paceline.server import limits, unsupported
from paceline.server.errors import ApiError
from paceline.server.fields import Count, RequestId, TokenId, num_chars, read_prompts
from paceline.server.generation import paced
from paceline.server.route import Route
from paceline.server.service import Call

Texts = str | list[str]


class _PoolingRequest(Struct, kw_only=True):
    model: str | None = None
    truncate_prompt_tokens: int | None = None
    truncation_side: Side | None = None
    padding: Padding | None = None
    use_activation: bool | None = None
    priority: int = 0
    cache_salt: str | None = None
    request_id: RequestId | None = None

    def options(self, call: Call, **params: Any) -> dict[str, Any]:
        """For `AsyncLLM.embed` and `score`."""
        for name in ("truncate_prompt_tokens", "truncation_side", "padding", "use_activation"):
            params[name] = getattr(self, name)
        pooling = PoolingParams(**params)
        return {
            "pooling_params": pooling,
            "priority": call.priority(self.priority),
            "cache_salt": self.cache_salt,
        }

    async def begin(self, call: Call, field: str, inputs: Sequence[object], length: int) -> None:
        """`length` is that of all the inputs, in characters. A pad token counts as one."""
        if self.padding == "max_length":
            length += len(inputs) * call.service.engine.info.max_model_len
        await call.begin_pooling(self.request_id, field, inputs, length)


class EmbeddingRequest(_PoolingRequest, kw_only=True):
    input: str | list[str | TokenId | list[TokenId]]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Count | None = None
    prompt_name: str | None = None
    add_special_tokens: bool = True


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


class RerankRequest(_PoolingRequest, kw_only=True):
    query: str
    documents: list[str | RerankDocument]
    top_n: Count = 0  # 0 is all
    return_documents: bool = True


class PoolingUsage(Struct):
    prompt_tokens: int
    total_tokens: int


class Embedding(Struct, tag_field="object", tag="embedding"):
    index: int
    embedding: list[float] | str


class EmbeddingList(Struct, tag_field="object", tag="list"):
    id: str
    created: int
    model: str
    data: list[Embedding]
    usage: PoolingUsage


class Score(Struct, tag_field="object", tag="score"):
    index: int
    score: float


class ScoreList(Struct, tag_field="object", tag="list"):
    id: str
    created: int
    model: str
    data: list[Score]
    usage: PoolingUsage


class RerankResult(Struct, omit_defaults=True):
    index: int
    relevance_score: float
    document: RerankDocument | None = None


class Reranking(Struct):
    id: str
    model: str
    results: list[RerankResult]
    usage: PoolingUsage


async def create_embeddings(call: Call, request: EmbeddingRequest) -> EmbeddingList:
    prompts = read_prompts("input", request.input)
    options = request.options(
        call,
        dimensions=request.dimensions,
        prompt_name=request.prompt_name,
    )
    await request.begin(call, "input", prompts, sum(map(num_chars, prompts)))
    outputs = await call.service.engine.embed(
        prompts, add_special_tokens=request.add_special_tokens, **options
    )
    encode = _base64 if request.encoding_format == "base64" else lambda values: values
    data = await paced(Embedding(i, encode(o.outputs.embedding)) for i, o in enumerate(outputs))
    return EmbeddingList(
        f"embd-{call.id}", int(time.time()), call.model_name, data, _usage(outputs)
    )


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
    return Reranking(f"rerank-{call.id}", call.model_name, best, _usage(outputs))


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
        return await call.service.engine.score(queries, documents, **request.options(call))
    except ValidationError as error:
        names = {"queries": fields[0], "documents": fields[1], "prompt": fields[1]}
        error.parameter = names.get(error.parameter or "", error.parameter)
        raise


def _base64(values: list[float]) -> str:
    return base64.b64encode(struct.pack(f"<{len(values)}f", *values)).decode()


def _usage(outputs: Sequence[PoolingRequestOutput[Any]]) -> PoolingUsage:
    count = sum(len(output.prompt_token_ids) for output in outputs)
    return PoolingUsage(count, count)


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
