"""Sampling as textbooks give it, over transformers' logits. It shares no code with paceline."""

import math
from collections import Counter

from tests.support.models import logits_of


def processed_logits(model, prompt, output, params):
    x = logits_of(model, [*prompt, *output])[-1].double()
    for token in set(range(len(x))).difference(params.allowed_token_ids or range(len(x))):
        x[token] = -math.inf
    for token, bias in (params.logit_bias or {}).items():
        x[token] += bias
    if len(output) < params.min_tokens:
        x[list(params.stop_token_ids)] = -math.inf
    for token in {*prompt, *output}:
        x[token] *= 1 / params.repetition_penalty if x[token] > 0 else params.repetition_penalty
    for token, count in Counter(output).items():
        x[token] -= params.frequency_penalty * count + params.presence_penalty
    if params.temperature == 0:
        return x
    x /= params.temperature
    x[x.softmax(0) < params.min_p * x.softmax(0).max()] = -math.inf
    order = x.argsort(descending=True)
    if params.top_k > 0:
        x[order[params.top_k :]] = -math.inf
    shares = x.softmax(0)[order]
    if params.top_p < 1:
        x[order[shares.cumsum(0) - shares >= params.top_p]] = -math.inf
    return x
