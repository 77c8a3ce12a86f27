"""Beam search, above the engine: each step of a beam is a request for one token's logprobs.

The prefix cache holds what the beams have in common, so a step computes at most a block for each.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from paceline import checks
from paceline.config import EngineArgs
from paceline.exceptions import PacelineError, ValidationError
from paceline.inputs import TokensPrompt
from paceline.logprobs import Position
from paceline.outputs import RequestOutput
from paceline.sampling_params import BeamSearchParams, RequestOutputKind, SamplingParams


@dataclass(slots=True)
class BeamSearchSequence:
    tokens: list[int]  # the prompt's, then those found
    logprobs: list[Position]  # the candidates at each position that was searched
    cum_logprob: float = 0.0
    text: str | None = None
    finish_reason: str | None = None
    stop_reason: int | None = None


@dataclass(slots=True)
class BeamSearchOutput:
    sequences: list[BeamSearchSequence]  # the best first


def step_params(params: BeamSearchParams, args: EngineArgs) -> SamplingParams:
    """It asks for twice the width, so that enough candidates are left if some end the text."""
    if not args.logprobs_mode.endswith("logprobs"):
        raise ValidationError(
            f"Beam search adds logprobs up, and logprobs_mode is {args.logprobs_mode}.",
            parameter="use_beam_search",
        )
    if 0 <= args.max_logprobs < 2 * params.beam_width:
        expected = f"at most {args.max_logprobs // 2}, which is half of max_logprobs"
        raise checks.wrong("beam_width", expected, params.beam_width)
    return SamplingParams(
        max_tokens=1,
        logprobs=2 * params.beam_width,
        temperature=params.temperature or 1.0,
        seed=0,  # the drawn token is not used
        detokenize=False,
        output_kind=RequestOutputKind.FINAL_ONLY,
    )


class BeamSearch:
    """Of one prompt. Run `prompts` and give the outputs to `advance`, until there are none."""

    def __init__(
        self,
        prompt: TokensPrompt,
        params: BeamSearchParams,
        eos_token_ids: Collection[int],
        max_model_len: int,
    ) -> None:
        self._prompt, self._params = prompt, params
        self._ends = () if params.ignore_eos else eos_token_ids
        token_ids = prompt["prompt_token_ids"]
        self._max_tokens = min(params.max_tokens, max_model_len - len(token_ids))
        self._open = [BeamSearchSequence(token_ids, [])]
        self._ended: list[BeamSearchSequence] = []

    def prompts(self) -> list[TokensPrompt]:
        return [{**self._prompt, "prompt_token_ids": beam.tokens} for beam in self._open]

    def advance(self, outputs: Sequence[RequestOutput]) -> None:
        width, steps = self._params.beam_width, [output.outputs[0] for output in outputs]
        for step in steps:
            if step.finish_reason == "error":
                raise PacelineError(f"Beam search failed: {step.stop_reason}")
        if any(step.finish_reason == "abort" for step in steps):
            return self._end_all("abort")
        candidates: list[tuple[float, int, BeamSearchSequence, Position]] = []
        for beam, step in zip(self._open, steps, strict=True):
            [position] = step.logprobs or ()
            for token in sorted(position, key=lambda t: (-position[t].logprob, t))[: 2 * width]:
                candidates.append(
                    (beam.cum_logprob + position[token].logprob, token, beam, position)
                )
        self._open = []
        for total, token, parent, position in sorted(candidates, key=lambda one: -one[0]):
            if token not in self._ends and len(self._open) == width:
                continue
            beam = BeamSearchSequence([*parent.tokens, token], [*parent.logprobs, position], total)
            if token in self._ends:
                beam.finish_reason, beam.stop_reason = "stop", token
                if not self._params.include_stop_str_in_output:
                    beam.tokens.pop()
            (self._ended if beam.finish_reason else self._open).append(beam)
        self._ended = self.best()
        if self._open and len(self._open[0].logprobs) == self._max_tokens:
            self._end_all("length")
        elif self._open and self._is_settled():
            self._open = []
        return None

    def best(self) -> list[BeamSearchSequence]:
        """Of the beams that have ended."""
        return sorted(self._ended, key=self._score, reverse=True)[: self._params.beam_width]

    def _score(self, beam: BeamSearchSequence, length: int | None = None) -> float:
        length = length or len(beam.logprobs) or 1
        return float(beam.cum_logprob / length**self._params.length_penalty)

    def _is_settled(self) -> bool:
        """Whether no open beam could pass an ended one, even with only sure tokens to come."""
        if len(self._ended) < self._params.beam_width:
            return False
        reach = max(self._score(self._open[0], length) for length in (None, self._max_tokens))
        return reach < self._score(self._ended[-1])

    def _end_all(self, reason: str) -> None:
        for beam in self._open:
            beam.finish_reason = reason
        self._ended, self._open = self._ended + self._open, []
