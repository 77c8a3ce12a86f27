"""Admits prompts to embed or classify and pairs to score, and makes their outputs."""

import dataclasses
import itertools
import math
import operator
from array import array
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from paceline import checks
from paceline.config import EngineArgs
from paceline.config.pooling import Pooling
from paceline.exceptions import PacelineError, ValidationError
from paceline.messages import EngineRequest, PoolingSpec, RequestUpdate, SamplingSpec
from paceline.outputs import (
    ClassificationOutput,
    ClassificationRequestOutput,
    EmbeddingOutput,
    EmbeddingRequestOutput,
    LateChunkingMetadata,
    PoolingOutput,
    PoolingRequestOutput,
    ScoringOutput,
    ScoringRequestOutput,
)
from paceline.pooling_params import PoolingParams
from paceline.requests.admission import check_priority
from paceline.requests.late_chunks import locate_chunks, unchunkable
from paceline.requests.pooling_text import PoolingText
from paceline.requests.prompts import Prompt, PromptReader, check_salt, empty_prompt, for_each
from paceline.requests.request import POISON_REQUEST, Request, random_uuid
from paceline.requests.sample import Sample
from paceline.requests.truncation import encode_pair, truncated
from paceline.sampling_params import RequestOutputKind, SamplingParams, Side

T = TypeVar("T")

# To the scheduler and the tracker, a pooled prompt is one whose only token is dropped.
_ONE_DRAW = SamplingSpec(seed=0, max_tokens=1)
_QUERY_ROWS = 256  # compared with a document at once, which bounds the products' memory
_NO_TEXT = SamplingParams(detokenize=False, output_kind=RequestOutputKind.FINAL_ONLY)


class PoolingRequest(Request):
    def __init__(self, sequence: EngineRequest, size: int | None) -> None:
        super().__init__(sequence.request_id, None, _NO_TEXT, 0, [sequence], None)
        self._size = size  # of the leading values that are kept
        self._pooled: bytes | None = None
        self.late_chunking: LateChunkingMetadata | None = None
        run = sequence.pooling.tokens_per_vector if sequence.pooling else 0
        self.num_vectors = -(-len(self.prompt_token_ids) // run) if run else 1

    def add(self, sample: Sample, update: RequestUpdate, now: float) -> None:
        self._pooled = update.pooled
        super().add(sample, update, now)

    def values(self) -> list[float]:
        return array("f", self._result())[: self._size].tolist()

    def matrix(self) -> Any:
        """float32 [num_vectors, size]."""
        import numpy as np  # which is slow to import

        vectors = np.frombuffer(self._result(), np.float32).reshape(self.num_vectors, -1)
        return vectors[:, : self._size]

    def _result(self) -> bytes:
        if self._pooled is None:
            reason = str(self.samples[0].stop_reason or "The request was aborted.")
            # A request that kills the engine is the caller's fault, and must not be retried.
            kind = ValidationError if reason.startswith(POISON_REQUEST) else PacelineError
            raise kind(f"Pooling failed. {reason}")
        return self._pooled

    def embedding(self) -> EmbeddingRequestOutput:
        cached = self._num_cached_tokens
        output = EmbeddingOutput(self.values())
        return EmbeddingRequestOutput(self.request_id, output, self.prompt_token_ids, cached)

    def token_embeddings(self) -> PoolingRequestOutput[PoolingOutput]:
        output = PoolingOutput(self.matrix().copy())  # so that the caller may change it
        return PoolingRequestOutput(
            self.request_id, output, self.prompt_token_ids, late_chunking=self.late_chunking
        )

    def classification(self) -> ClassificationRequestOutput:
        output, cached = ClassificationOutput(self.values()), self._num_cached_tokens
        return ClassificationRequestOutput(self.request_id, output, self.prompt_token_ids, cached)

    def score(
        self, other: "PoolingRequest | None" = None, similarity: str = "cosine"
    ) -> ScoringRequestOutput:
        """The head's score, or else the similarity of the two embeddings."""
        ids, cached = self.prompt_token_ids, self._num_cached_tokens
        if other is None:
            return ScoringRequestOutput(
                self.request_id, ScoringOutput(self.values()[0]), ids, cached
            )
        if similarity == "maxsim":
            score = ScoringOutput(_max_sim(self.matrix(), other.matrix()))
        else:
            score = ScoringOutput(_similarity(similarity, self.values(), other.values()))
        name, cached = f"{self.request_id}_{other.request_id}", cached + other._num_cached_tokens
        return ScoringRequestOutput(name, score, ids + other.prompt_token_ids, cached)


def _max_sim(query: Any, document: Any) -> float:
    """Late interaction: the sum, over the query's vectors, of each one's best product."""
    starts = range(0, len(query), _QUERY_ROWS)
    return float(sum((query[at : at + _QUERY_ROWS] @ document.T).max(1).sum() for at in starts))


def _similarity(name: str, a: list[float], b: list[float]) -> float:
    """Distances are negated, so that a higher score is always a closer match."""
    if name == "euclidean":
        return -math.dist(a, b)
    if name == "manhattan":
        return -sum(abs(x - y) for x, y in zip(a, b, strict=True))
    product: float = sum(map(operator.mul, a, b))
    return product if name == "dot" else product / (math.hypot(*a) * math.hypot(*b) or 1)


@dataclass(frozen=True)
class PoolingJob(Generic[T]):
    requests: list[PoolingRequest]
    outputs: Callable[[], list[T]]  # once all the requests have finished


@dataclass(frozen=True, kw_only=True)
class PoolingOptions:
    """What all the prompts of a call share."""

    add_special_tokens: Any = True
    overrides: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # of the params' fields
    priority: Any = 0
    cache_salt: Any = None


class PoolingAdmission:
    """Queues nothing, and any thread may use it."""

    def __init__(
        self, args: EngineArgs, pooling: Pooling, prompts: PromptReader, max_model_len: int
    ) -> None:
        self._args, self._pooling, self._prompts = args, pooling, prompts
        self._max_model_len = max_model_len
        self._prefix, self._numbers = random_uuid()[:8], itertools.count()

    def embed(
        self, prompts: Sequence[Any], params: Sequence[Any], options: PoolingOptions
    ) -> PoolingJob[PoolingRequestOutput[Any]]:
        requests = self._embed(prompts, params, options)
        if self._pooling.is_per_token:
            return PoolingJob(requests, lambda: [one.token_embeddings() for one in requests])
        return PoolingJob(requests, lambda: [request.embedding() for request in requests])

    def classify(
        self, prompts: Sequence[Any], params: Sequence[Any], options: PoolingOptions
    ) -> PoolingJob[ClassificationRequestOutput]:
        requests = self._embed(prompts, params, options)
        return PoolingJob(requests, lambda: [request.classification() for request in requests])

    def score(
        self,
        queries: Any,
        documents: Any,
        params: Any,
        options: PoolingOptions,
        chat_template: Any = None,
    ) -> PoolingJob[ScoringRequestOutput]:
        pairs = self._pairs(queries, documents)
        if (chunking := getattr(params, "late_chunking_params", None)) is not None:
            raise checks.wrong("late_chunking_params", "left out for scores", chunking)
        if chat_template is not None or (self._args.chat_template and self._pooling.labels):
            written = self._write_pairs(pairs, chat_template)
            whole = self._embed(written, [params] * len(pairs), options)
            return PoolingJob(whole, lambda: [request.score() for request in whole])
        if self._pooling.task == "embed":
            texts = list(dict.fromkeys(itertools.chain(*pairs)))
            made = self._embed(texts, [params] * len(texts), options)
            by_text = dict(zip(texts, made, strict=True))
            kind = "maxsim" if self._pooling.is_per_token else self._pooling.similarity
            return PoolingJob(made, lambda: [by_text[a].score(by_text[b], kind) for a, b in pairs])
        if options.add_special_tokens is not True:
            raise checks.wrong("add_special_tokens", "true for a pair", options.add_special_tokens)
        checked = self._checked(params, options)
        limit, side = self._limit(checked), self._side(checked)
        text = self._text_for(checked.prompt_name, "score")

        def admit(index: int) -> PoolingRequest:
            pair = text.complete(pairs[index][0]), text.cased(pairs[index][1])
            for one in pair if limit is None else ():
                self._prompts.refuse_overlong(one)
            ids, types = encode_pair(self._prompts, pair, limit, side)
            prompt = Prompt(None, self._prompts.check_ids("prompt", ids), None)
            return self._request(prompt, checked, options, tuple(types))

        requests = for_each(len(pairs), admit)
        return PoolingJob(requests, lambda: [request.score() for request in requests])

    def _embed(
        self, prompts: Sequence[Any], params: Sequence[Any], options: PoolingOptions
    ) -> list[PoolingRequest]:
        distinct = {id(one): one for one in params}
        checked = {key: self._checked(one, options) for key, one in distinct.items()}
        read: list[Prompt] = for_each(len(prompts), lambda i: self._prompts.read(prompts[i]))
        for prompt in read:
            checks.unsupported("multi_modal_data for embeddings", prompt.multi_modal_data)
        # Token ids are used as they are. Texts get the model's prompt, and perhaps its template.
        is_text = [prompt.token_ids is None for prompt in read]
        given_texts = [prompt.text or "" for prompt in read]
        names = {checked[id(one)].prompt_name for one in itertools.compress(params, is_text)}
        texts = {name: self._text_for(name, "prompt") for name in names}
        for prompt, one in itertools.compress(zip(read, params, strict=True), is_text):
            prompt.text = texts[checked[id(one)].prompt_name].complete(prompt.text or "")
            if self._limit(checked[id(one)]) is None:
                self._prompts.refuse_overlong(prompt.text)
        uses_template = self._pooling.message_format is not None
        adds_special = options.add_special_tokens and not uses_template
        self._prompts.tokenize(read, adds_special)
        unpooled = {name: text.num_unpooled_tokens() for name, text in texts.items()}

        def admit(index: int) -> PoolingRequest:
            prompt, own = read[index], checked[id(params[index])]
            ids, limit, side = prompt.token_ids or [], self._limit(own), self._side(own)
            if limit is not None and len(ids) > limit:
                if not (is_text[index] and adds_special):
                    prompt.text = None  # the tokenizer has added no special token to keep
                prompt.token_ids = truncated(self._prompts, prompt, limit, side)
                if is_text[index] and uses_template and side == "right":
                    ending = texts[own.prompt_name].template_ending()[-limit:]
                    prompt.token_ids[limit - len(ending) :] = ending
            num_unpooled = unpooled[own.prompt_name] if is_text[index] else 0
            request = self._request(prompt, own, options, num_unpooled=num_unpooled)
            if chunking := own.late_chunking_params:
                if not is_text[index] or uses_template:
                    raise unchunkable("plain text, and not token ids or a chat template")
                request.late_chunking = locate_chunks(
                    self._prompts,
                    prompt,
                    given_texts[index],
                    int(chunking.chunk_size),
                    adds_special,
                )
            return request

        return for_each(len(prompts), admit)

    def _write_pairs(self, pairs: list[tuple[str, str]], chat_template: Any) -> list[str]:
        """A template for pairs is given two messages, with the roles "query" and "document"."""
        if not self._pooling.labels:
            raise checks.wrong("chat_template", "left out for an embedding model", chat_template)
        if not isinstance(chat_template, str | None):
            raise checks.wrong("chat_template", "a Jinja template", chat_template)
        tokenizer = self._prompts.tokenizer_for("chat_template")
        source = tokenizer.get_chat_template(chat_template)
        chats = (
            [{"role": "query", "content": query}, {"role": "document", "content": document}]
            for query, document in pairs
        )
        return [tokenizer.render(source, messages, False, False, {}) for messages in chats]

    def _text_for(self, prompt_name: str | None, parameter: str) -> PoolingText:
        return PoolingText(self._pooling, self._prompts.tokenizer_for(parameter), prompt_name)

    def _pairs(self, queries: Any, documents: Any) -> list[tuple[str, str]]:
        firsts, seconds = self._texts("queries", queries), self._texts("documents", documents)
        if len(firsts) not in (1, len(seconds)):
            raise ValidationError(
                f"There are {len(firsts)} queries and {len(seconds)} documents. "
                "Give one query for all, or one for each.",
                parameter="queries",
            )
        return list(zip(itertools.cycle(firsts), seconds))

    def _texts(self, name: str, given: Any) -> list[str]:
        texts = given if isinstance(given, list | tuple) else [given]
        if not texts or not all(self._prompts.check_text(name, text) for text in texts):
            raise checks.wrong(name, "text, or a list of texts, and none empty", given)
        return list(texts)

    def _checked(self, given: Any, options: PoolingOptions) -> PoolingParams:
        given = PoolingParams() if given is None else given
        if not isinstance(given, PoolingParams):
            raise checks.wrong("pooling_params", "a PoolingParams", given)
        params = dataclasses.replace(given, **options.overrides)
        if (keep := params.truncate_prompt_tokens or 0) > self._max_model_len:
            raise checks.wrong("truncate_prompt_tokens", f"at most {self._max_model_len}", keep)
        if params.late_chunking_params is not None:
            if not self._pooling.is_per_token:
                raise unchunkable("an engine whose pooler_config has the task 'token_embed'")
            if params.truncate_prompt_tokens is not None or params.padding == "max_length":
                raise unchunkable("the whole text, with no truncation or padding")
        size, shorter = self._pooling.size, self._pooling.shorter_sizes
        if (wanted := params.dimensions) is not None:
            if self._pooling.task == "score":
                raise checks.wrong("dimensions", "left out for a model with a head", wanted)
            if wanted > size or (wanted != size and wanted not in shorter):
                expected = f"one of {shorter}" if isinstance(shorter, tuple) else f"at most {size}"
                untrained = f"{size} unless hf_overrides sets is_matryoshka for this model"
                raise checks.wrong("dimensions", expected if shorter else untrained, wanted)
        return params

    def _side(self, params: PoolingParams) -> Side:
        side = params.truncation_side or self._pooling.truncation_side
        return "left" if side == "left" else "right"

    def _limit(self, params: PoolingParams) -> int | None:
        keep = params.truncate_prompt_tokens
        return self._max_model_len if keep == -1 else keep

    def _pad_token_id(self) -> int:
        if (token_id := self._prompts.tokenizer_for("padding").pad_token_id) is None:
            message = (
                "padding needs a pad token, and this model's tokenizer has none. Leave it out."
            )
            raise ValidationError(message, parameter="padding")
        return self._prompts.check_ids("padding", [token_id])[0]

    def _request(
        self,
        prompt: Prompt,
        params: PoolingParams,
        options: PoolingOptions,
        token_types: tuple[int, ...] = (),
        num_unpooled: int = 0,
    ) -> PoolingRequest:
        if not prompt.token_ids:
            raise empty_prompt()
        if len(prompt.token_ids) > self._max_model_len:
            raise ValidationError(
                f"The model's maximum context length is {self._max_model_len} tokens, but the "
                f"input has {len(prompt.token_ids)}. Shorten it, or set truncate_prompt_tokens "
                "(-1 keeps what fits).",
                parameter="prompt",
            )
        if params.padding == "max_length":
            num_pads = self._max_model_len - len(prompt.token_ids)
            prompt.token_ids += [self._pad_token_id()] * num_pads
            token_types += (0,) * (num_pads if token_types else 0)
        asked = params.use_activation
        use_activation = self._pooling.use_activation if asked is None else asked
        # sentence-transformers cuts to truncate_dim after it normalises. A caller who asks for
        # unit length gets the cut first.
        size = self._pooling.size if self._pooling.task == "embed" else None
        dimensions = params.dimensions or (size if asked else None)
        num_unpooled = min(num_unpooled, len(prompt.token_ids) - 1)
        chunking = params.late_chunking_params
        run = int(chunking.chunk_size if chunking else self._pooling.is_per_token)
        return PoolingRequest(
            EngineRequest(
                request_id=f"{self._prefix}-{next(self._numbers)}",
                prompt_token_ids=prompt.token_ids,
                sampling=_ONE_DRAW,
                priority=check_priority(options.priority, self._args),
                cache_salt=prompt.cache_salt or check_salt(options.cache_salt),
                pooling=PoolingSpec(dimensions, use_activation, token_types, num_unpooled, run),
            ),
            size,
        )
