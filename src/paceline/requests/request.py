"""An admitted request, from which its reader takes outputs."""

import time
import uuid

from paceline.logprobs import FlatLogprobs, PromptLogprobs, UnreadLogprobs
from paceline.lora.request import LoRARequest
from paceline.messages import AdapterSpec, EngineRequest, FirstTokenInfo, RequestUpdate
from paceline.outputs import RequestMetrics, RequestOutput
from paceline.requests.observer import SequenceReport
from paceline.requests.sample import Sample
from paceline.sampling_params import RequestOutputKind, SamplingParams
from paceline.text.tokenizer import Tokenizer

POISON_REQUEST = "The engine failed each time that it ran this request, also with no other running."


def random_uuid() -> str:
    return uuid.uuid4().hex


class Request:
    """Outputs are not queued: `take` builds one from all that has come since the last."""

    def __init__(
        self,
        request_id: str,
        prompt: str | None,
        params: SamplingParams,
        max_tokens: int,
        sequences: list[EngineRequest],
        tokenizer: Tokenizer | None,
    ) -> None:
        self.request_id = request_id
        self.prompt = prompt
        self.prompt_token_ids = sequences[0].prompt_token_ids
        self.sequences = sequences
        self.lora_request: LoRARequest | None = None
        self.replica = 0  # the one that has it
        tokenizer = tokenizer if params.detokenize else None
        self.samples = [Sample(i, seq, params, tokenizer) for i, seq in enumerate(sequences)]
        self.metrics = RequestMetrics(time.time(), time.monotonic())
        self.is_streamed = params.output_kind is not RequestOutputKind.FINAL_ONLY
        self.has_output = False  # whether `take` has something to give
        self._is_delta = params.output_kind is RequestOutputKind.DELTA
        self.max_tokens = max_tokens
        self._names = tokenizer.pieces.all if tokenizer else None
        self._logprobs_type = FlatLogprobs if params.flat_logprobs else UnreadLogprobs
        self._stream_interval = params.stream_interval or 1
        self.reports_each_token = self.is_streamed and params.n == 1 and self._stream_interval == 1
        self._num_unfinished = len(sequences)
        self._changed: dict[int, Sample] = {}
        self._num_cached_tokens = 0
        self._prompt_logprobs: PromptLogprobs | None = None
        # They come with sample 0, and belong in the first output.
        self._awaits_prompt_logprobs = params.prompt_logprobs is not None

    @property
    def finished(self) -> bool:
        return not self._num_unfinished

    def use_adapter(self, lora_request: LoRARequest, adapter: AdapterSpec) -> None:
        self.lora_request = lora_request
        for sequence in self.sequences:
            sequence.adapter = adapter

    def add(self, sample: Sample, update: RequestUpdate, now: float) -> None:
        if update.first is not None:
            self._start(sample, update.first, now)
        if self.max_tokens == 0 and update.finish_reason != "error":
            update = RequestUpdate(update.request_id, [], "length")
        sample.add(update)
        sample.last_token_time = now
        if sample.finish_reason is not None:
            self._end(sample)
        elif self.is_streamed:
            num_new = len(sample.token_ids) - sample.num_taken
            if num_new >= self._stream_interval or not sample.num_taken:
                self._changed[sample.index] = sample
                self.has_output = not self._awaits_prompt_logprobs

    def cut_short(self, sample: Sample, reason: str, cause: str | None = None) -> None:
        sample.finish(reason, cause, len(sample.token_ids))
        self._end(sample)

    def take(self) -> RequestOutput:
        prompt_logprobs, samples = self._prompt_logprobs, self.samples
        if self._is_delta:
            self._prompt_logprobs = None
            if len(samples) > 1:
                samples = [self._changed[index] for index in sorted(self._changed)]
        self._changed.clear()
        self.has_output = False
        finished = not self._num_unfinished
        return RequestOutput(
            self.request_id,
            self.prompt,
            self.prompt_token_ids,
            prompt_logprobs,
            [samples[0].take()] if len(samples) == 1 else [sample.take() for sample in samples],
            finished,
            self.metrics if finished else None,
            self.lora_request,
            self._num_cached_tokens,
        )

    def report(self, sample: Sample, now: float) -> SequenceReport:
        queued = self.metrics.queued_ts
        scheduled = sample.scheduled_time or now
        first_token = sample.first_token_time or now
        return SequenceReport(
            finish_reason=str(sample.finish_reason),
            num_prompt_tokens=len(self.prompt_token_ids),
            num_generated_tokens=len(sample.token_ids),
            index=sample.index,
            n=len(self.samples),
            max_tokens=self.max_tokens,
            queue_time=scheduled - queued,
            prefill_time=first_token - scheduled,
            decode_time=now - first_token,
            e2e_time=now - queued,
            replica=self.replica,
            longest_output=max(len(s.token_ids) for s in self.samples) if self.finished else None,
        )

    def _start(self, sample: Sample, first: FirstTokenInfo, now: float) -> None:
        sample.scheduled_time, sample.first_token_time = first.scheduled_time, now
        metrics = self.metrics
        if not metrics.first_token_ts:
            metrics.scheduled_ts, metrics.first_token_ts = first.scheduled_time, now
            metrics.first_token_latency = now - metrics.queued_ts
            self._num_cached_tokens = first.num_cached_tokens
        if first.prompt_scores is not None:
            logprobs = self._logprobs_type(self._names, is_prompt=True)
            for scores in first.prompt_scores:
                logprobs.add(scores)
            self._prompt_logprobs = logprobs
            self._awaits_prompt_logprobs = False

    def _end(self, sample: Sample) -> None:
        self._num_unfinished -= 1
        self._changed[sample.index] = sample
        self.metrics.num_generation_tokens += len(sample.token_ids)
        self.metrics.last_token_ts = max(self.metrics.last_token_ts, sample.last_token_time)
        if sample.index == 0:
            self._awaits_prompt_logprobs = False
        self.has_output = self.finished or (self.is_streamed and not self._awaits_prompt_logprobs)
