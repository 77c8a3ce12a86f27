"""Beam search as a request's stream, whose only output has a sample for each beam."""

from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, closing
from typing import Any

from paceline.api.async_llm import AsyncLLM
from paceline.exceptions import ValidationError
from paceline.inputs import TokensPrompt
from paceline.outputs import CompletionOutput, RequestOutput
from paceline.requests.beams import BeamSearch, step_params
from paceline.requests.request import Request
from paceline.sampling_params import BeamSearchParams, SamplingParams

# Nothing is drawn, and the text is decoded whole, so these change nothing.
_WITHOUT_EFFECT = ("top_p", "top_k", "min_p", "seed", "spaces_between_special_tokens")
_HONOURED = (
    *("n", "max_tokens", "temperature", "length_penalty", "ignore_eos", "skip_special_tokens"),
    *("include_stop_str_in_output", "truncate_prompt_tokens", "truncation_side"),
)


def check_beam_settings(sampling: dict[str, Any]) -> None:
    """Refuse any setting that beam search would ignore, unless it has its default value."""
    plain = SamplingParams()
    for name, value in sampling.items():
        if name not in (*_HONOURED, *_WITHOUT_EFFECT) and value != getattr(plain, name):
            message = f"Beam search cannot be combined with {name}. Leave one of them out."
            raise ValidationError(message, parameter=name)


def beam_params(request: Request, settings: dict[str, Any]) -> BeamSearchParams:
    if request.sequences[0].media:
        raise ValidationError("Beam search takes only text.", parameter="use_beam_search")
    names = BeamSearchParams.__dataclass_fields__.keys() & settings.keys() - {"max_tokens"}
    same = {name: settings[name] for name in names}
    return BeamSearchParams(len(request.sequences), request.max_tokens, **same)


class BeamStream:
    """Used in place of an `OutputStream`. `request` has been admitted, and is never submitted."""

    def __init__(
        self, engine: AsyncLLM, request: Request, params: BeamSearchParams, rank: int | None
    ) -> None:
        self.request_id, self.prompt_token_ids = request.request_id, request.prompt_token_ids
        self._engine, self._request, self._params, self._rank = engine, request, params, rank
        try:
            self._step = step_params(params, engine.args)
        except ValidationError as error:
            error.parameter = "n" if error.parameter == "beam_width" else error.parameter
            raise
        self._streams = ExitStack()  # of the step that is running
        self.close: Callable[[], None] = self._streams.close

    async def __aiter__(self) -> AsyncIterator[RequestOutput]:
        engine, request, first = self._engine, self._request, self._request.sequences[0]
        start = TokensPrompt(prompt_token_ids=self.prompt_token_ids)
        if first.cache_salt:
            start["cache_salt"] = first.cache_salt
        search = BeamSearch(start, self._params, engine.eos_token_ids, engine.info.max_model_len)
        while prompts := search.prompts():
            # The best beam runs under the request's own id, so an abort of that ends the search.
            named = {f"{self.request_id}{f'-{i}' if i else ''}": p for i, p in enumerate(prompts)}
            steps = await engine.admit(
                named, self._step, lora_request=request.lora_request, priority=first.priority
            )
            with self._streams as stack:
                streams = [
                    stack.enter_context(closing(s)) for s in engine.submit(steps, self._rank)
                ]
                search.advance([await anext(stream) for stream in streams])
        outputs = []
        for index, beam in enumerate(search.best()):
            tokens = beam.tokens[len(self.prompt_token_ids) :]
            text = engine.get_tokenizer().decode(tokens, self._params.skip_special_tokens)
            ending = beam.finish_reason, beam.stop_reason
            outputs.append(CompletionOutput(index, text, tokens, beam.cum_logprob, None, *ending))
        yield RequestOutput(
            self.request_id, request.prompt, self.prompt_token_ids, None, outputs, True
        )
