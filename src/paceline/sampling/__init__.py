"""From logits to tokens: per-request settings, custom processors and logprobs."""
