"""Token scores, as outputs report them."""

from dataclasses import dataclass


@dataclass(slots=True)
class Logprob:
    logprob: float  # a logit in the "logits" modes; minus infinity for a masked token
    rank: int | None = None  # 1 for the likeliest token
    decoded_token: str | None = None


# One dict per position, by token id. The token that stands at the position comes first.
SampleLogprobs = list[dict[int, Logprob]]
PromptLogprobs = list[dict[int, Logprob] | None]  # the first token has no score
