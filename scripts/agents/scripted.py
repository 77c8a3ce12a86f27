"""Makes a model of random weights say what a request's `vllm_xargs` spell out."""

import math

from paceline.v1.sample.logits_processor import AdapterLogitsProcessor

MAX_STRAYING_TOKENS = 100


class Scripted(AdapterLogitsProcessor):
    """It only adds to logits, so a grammar that forbids the script still wins."""

    def new_req_logits_processor(self, params):
        script, closers = params.extra_args["script"], params.extra_args["closers"]

        def edit(output_ids, logits):
            logits[closers] += 100  # off the script, a constrained reply ends soon
            if len(output_ids) < len(script):
                logits[script[len(output_ids)]] += 1000
            elif len(output_ids) > len(script) + MAX_STRAYING_TOKENS:
                logits.fill_(-math.inf)  # which fails the sample
            return logits

        return edit
