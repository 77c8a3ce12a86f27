import math

import pytest
import torch

from paceline import SamplingParams
from paceline.utils.torch_utils import async_tensor_h2d
from paceline.v1.sample.logits_processor import (
    AdapterLogitsProcessor,
    LogitsProcessor,
    MoveDirectionality,
)
from paceline.v1.worker.gpu.sample import logits_processor as by_slot


class CountsUp(LogitsProcessor):
    """Follows the batch protocol: each token is the last plus the request's `stride`."""

    def __init__(self, config, device, is_pin_memory):
        self.rows = {}

    def update_state(self, update):
        if update is None:
            return
        for index in update.removed:
            del self.rows[index]
        for index, params, prompt, output in update.added:
            self.rows[index] = params.extra_args["stride"], prompt, output
        for source, target, direction in update.moved:
            displaced = self.rows.get(target)
            self.rows[target] = self.rows.pop(source)
            if direction is MoveDirectionality.SWAP:
                self.rows[source] = displaced

    def apply(self, logits):
        forced = logits.new_full(logits.shape, -math.inf)
        for index, (stride, prompt, output) in self.rows.items():
            forced[index, (output or prompt)[-1] + stride] = 0
        return forced


class SumsUp(by_slot.LogitsProcessor):
    """Follows the slot protocol: each token is a sum over all that its tables and context say."""

    def __init__(self, vllm_config, req_states):
        assert vllm_config.model_config.max_model_len == 64
        self.states, self.staged = req_states, [0] * req_states.max_num_reqs

    def add_request(self, req_idx, sampling_params):
        self.staged[req_idx] = sampling_params.extra_args["stride"]
        self.staged[req_idx] += int(self.states.prompt_len.np[req_idx])
        return True

    def apply_staged_writes(self):
        self.offsets = async_tensor_h2d(self.staged, self.states.device)

    def apply(self, logits, ctx):
        slots, states = ctx.expanded_idx_mapping, self.states
        lengths = states.total_len.gpu[slots]
        assert lengths.tolist() == ctx.seq_lens_upper_bound_np.tolist() == (ctx.pos + 1).tolist()
        assert slots.tolist() == ctx.idx_mapping_np.tolist()
        tokens = states.all_token_ids.gpu[slots]
        known = torch.arange(tokens.shape[1], device=states.device) < lengths[:, None]
        wanted = ((tokens * known).sum(1) + ctx.input_ids + self.offsets[slots]) % states.vocab_size
        return torch.full_like(logits, -math.inf).scatter(1, wanted[:, None], 0)


class Fails(AdapterLogitsProcessor):
    def new_req_logits_processor(self, params):
        def edit(prompt, output, logits):
            if len(output) == params.extra_args["fail_at"]:
                raise KeyError("on cue")
            return logits

        return edit if params.extra_args else None


def test_a_batch_processor_follows_requests_through_chunks_and_preemption(start):
    prompts = [list(range(10, 11 + 5 * index)) for index in range(6)]
    lengths = [30, 3, 25, 9, 28, 17]
    params = [
        SamplingParams(max_tokens=length, extra_args={"stride": index + 1})
        for index, length in enumerate(lengths)
    ]
    options = {"block_size": 16, "max_model_len": 64, "num_gpu_blocks_override": 6}
    with start(logits_processors=[CountsUp], max_num_batched_tokens=9, **options) as llm:
        results = llm.generate([{"prompt_token_ids": p} for p in prompts], params, use_tqdm=False)
        assert llm.llm_engine.stats.num_preemptions > 0
    for stride, (prompt, length, result) in enumerate(
        zip(prompts, lengths, results, strict=True), 1
    ):
        expected = [prompt[-1] + stride * step for step in range(1, length + 1)]
        assert list(result.outputs[0].token_ids) == expected


def test_a_slot_processor_follows_requests_through_preemption_and_a_failure(start):
    prompts = [list(range(10, 11 + 5 * index)) for index in range(7)]
    lengths = [30, 3, 25, 9, 28, 17, 5]
    extras = [{"stride": index} for index in range(6)] + [{}]
    params = [
        SamplingParams(max_tokens=length, ignore_eos=True, extra_args=extra)
        for length, extra in zip(lengths, extras, strict=True)
    ]
    options = {"block_size": 16, "max_model_len": 64, "num_gpu_blocks_override": 6}
    with start(logits_processors=[SumsUp], max_num_batched_tokens=9, **options) as llm:
        *results, failed = llm.generate(prompts, params, use_tqdm=False)
        assert llm.llm_engine.stats.num_preemptions > 0
    assert failed.outputs[0].finish_reason == "error"
    for stride, result in enumerate(results):
        tokens, prompt_len = prompts[stride], len(prompts[stride])
        for _ in range(lengths[stride]):
            tokens.append((sum(tokens) + tokens[-1] + stride + prompt_len) % 1003)
        assert list(result.outputs[0].token_ids) == tokens[prompt_len:]


def test_a_processor_that_raises_fails_its_request_alone(start):
    fields = {"temperature": 0, "max_tokens": 8, "ignore_eos": True}
    params = [SamplingParams(extra_args=extra, **fields) for extra in (None, {"fail_at": 3}, None)]
    with start(logits_processors=[f"{__name__}:Fails"]) as llm:
        results = llm.generate([{"prompt_token_ids": [4, 5]}] * 3, params, use_tqdm=False)
    first, failed, last = (result.outputs[0] for result in results)
    assert failed.finish_reason == "error" and "on cue" in failed.stop_reason
    assert len(first.token_ids) == 8 and first.token_ids == last.token_ids


@pytest.mark.parametrize("entry", ["no_such_module:Thing", "math:pi", "math"])
def test_a_wrong_processor_is_refused_at_start_up(start, entry):
    with pytest.raises(ValueError, match=f"logits processor '{entry}'"):
        start(logits_processors=[entry])
