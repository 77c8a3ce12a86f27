"""One of a request's `n` sequences: its tokens, text and scores so far."""

from paceline.logprobs import FlatLogprobs, Position, SampleLogprobs, UnreadLogprobs
from paceline.messages import EngineRequest, RequestUpdate
from paceline.outputs import CompletionOutput, WeightVersionSpan
from paceline.sampling_params import RequestOutputKind, SamplingParams
from paceline.text.detokenizer import Detokenizer, StopStrings
from paceline.text.pieces import PieceTable
from paceline.text.tokenizer import Tokenizer


class Sample:
    """Text is made when an output is taken, unless stop strings need it token by token."""

    def __init__(
        self,
        index: int,
        sequence: EngineRequest,
        params: SamplingParams,
        tokenizer: Tokenizer | None,
    ) -> None:
        self.index = index
        self.sequence = sequence  # with `token_ids`, all that is needed to resume it
        self.token_ids: list[int] = []
        self.finish_reason: str | None = None
        self.stop_reason: int | str | None = None
        self.scheduled_time = self.first_token_time = self.last_token_time = 0.0
        self.num_taken = 0  # tokens that have been in an output
        self._versions: list[WeightVersionSpan] = []
        self._params = params
        self._is_delta = params.output_kind is RequestOutputKind.DELTA

        self._names = tokenizer.pieces.all if tokenizer else None
        self._detokenizer = Detokenizer(_pieces(tokenizer, params)) if tokenizer else None
        self._stops = None
        if params.stop:
            self._stops = StopStrings(params.stop, params.include_stop_str_in_output)
        self._num_decoded = 0
        self._new_text: list[str] = []
        self._taken_text = ""

        is_scored = sequence.sampling.logprobs is not None
        # Those of a cumulative request are kept; the others are given away by `take`.
        kind = FlatLogprobs if params.flat_logprobs else UnreadLogprobs
        self._logprobs = kind(self._names) if is_scored else None
        self._taken_logprobs: list[Position] = []
        self._cumulative_logprob = 0.0
        self.needs_only_tokens = not is_scored and self._stops is None

    def add(self, update: RequestUpdate) -> None:
        start = len(self.token_ids)
        self.token_ids += update.token_ids
        end = len(self.token_ids)  # of the tokens that make text
        if update.finish_reason == "stop" and not self._params.include_stop_str_in_output:
            end -= 1
        if self._stops is not None:
            self._find_stop(self._stops, end)
        if self._logprobs is not None and update.scores:
            for scores in update.scores[: len(self.token_ids) - start]:
                self._logprobs.add(scores)
                self._cumulative_logprob += memoryview(scores.values).cast("f")[0]
        if update.finish_reason is not None and self.finish_reason is None:
            self.finish(update.finish_reason, update.stop_reason, end)

    def finish(self, reason: str, stop_reason: int | str | None, text_end: int) -> None:
        self.finish_reason, self.stop_reason = reason, stop_reason
        text = self._decode(text_end, final=True)
        if self._stops is not None:
            text = self._stops.push(text, may_stop=False) + self._stops.flush()
        self._new_text.append(text)

    def end_version(self, version: str) -> None:
        """The weights of this version have drawn the tokens since the last call."""
        start = self._versions[-1].end if self._versions else 0
        if start < len(self.token_ids):
            self._versions.append(WeightVersionSpan(version, start, len(self.token_ids)))

    def drop_text(self) -> None:
        """After a failure in making it, so that the sample can still be finished."""
        self._detokenizer = self._stops = None

    def take(self) -> CompletionOutput:
        count = len(self.token_ids)
        text = ""
        if self._new_text:
            text, self._new_text = "".join(self._new_text), []
        if self._num_decoded < count and self.finish_reason is None:
            text += self._decode(count)
        logprobs = None if self._logprobs is None else self._take_logprobs(self._logprobs)
        if self._is_delta:
            token_ids = self.token_ids[self.num_taken :]
        else:
            token_ids = self.token_ids.copy()
            text = self._taken_text = self._taken_text + text
        self.num_taken = count
        return CompletionOutput(
            self.index,
            text,
            token_ids,
            None if logprobs is None else self._cumulative_logprob,
            logprobs,
            self.finish_reason,
            self.stop_reason,
            self._versions if self.finish_reason else None,
        )

    def _take_logprobs(self, held: FlatLogprobs) -> SampleLogprobs:
        if self._params.output_kind is not RequestOutputKind.CUMULATIVE:
            self._logprobs = type(held)(self._names)
            return held
        if self._params.flat_logprobs:
            return held.copy()
        self._taken_logprobs += held[len(self._taken_logprobs) :]
        return self._taken_logprobs.copy()

    def _find_stop(self, stops: StopStrings, end: int) -> None:
        for count in range(self._num_decoded + 1, end + 1):
            self._new_text.append(stops.push(self._decode(count), count > self._params.min_tokens))
            if stops.matched is not None:
                self.finish_reason, self.stop_reason = "stop", stops.matched
                del self.token_ids[count:]
                return

    def _decode(self, end: int, final: bool = False) -> str:
        if self._detokenizer is None:
            return ""
        start, self._num_decoded = self._num_decoded, end
        return self._detokenizer.decode(self.token_ids[start:end], final)


def _pieces(tokenizer: Tokenizer, params: SamplingParams) -> PieceTable:
    pieces = tokenizer.pieces
    if params.skip_special_tokens:
        return pieces.without_special
    return pieces.all if params.spaces_between_special_tokens else pieces.unspaced_special
