"""Made-up steps of every padded shape, for ops that compile a program for each.

They are traced and never run, so they need not fit the context or the cache.
"""

from itertools import groupby, product

from msgspec.structs import replace

from paceline.config import EngineArgs
from paceline.messages import SamplingSpec
from paceline.platforms.fixed_shapes import FixedShapeOps
from paceline.platforms.ops import Ops
from paceline.worker.memory import Limits
from paceline.worker.pooling import PoolingRunner
from paceline.worker.protocol import NO_ADAPTER, NewRow, StepPlan
from paceline.worker.step_runner import StepRunner

_PLAIN = SamplingSpec(seed=0, max_tokens=1)
_EVERY_STAGE = replace(
    _PLAIN,
    temperature=1.0,
    top_p=0.9,
    repetition_penalty=1.1,
    allowed_token_ids=(0,),
    logit_bias={0: 1.0},
)


def compile_buckets(
    ops: Ops, runner: StepRunner, limits: Limits, args: EngineArgs, vocab_size: int
) -> None:
    if isinstance(ops, FixedShapeOps):
        ops.compile_ahead(_Steps(ops, runner, limits, args, vocab_size).run)


class _Steps:
    def __init__(
        self,
        ops: FixedShapeOps,
        runner: StepRunner,
        limits: Limits,
        args: EngineArgs,
        vocab_size: int,
    ) -> None:
        self._runner = runner
        self._token_counts = _bucket_ends(ops, limits.max_num_batched_tokens)
        self._seq_counts = _bucket_ends(ops, limits.max_num_seqs)
        self._slots = [NO_ADAPTER, 0] if args.enable_lora else [NO_ADAPTER]
        most = vocab_size if args.max_logprobs < 0 else min(args.max_logprobs, vocab_size)
        self._top_counts = sorted({0, most})

    def run(self) -> None:
        for slot in self._slots:
            self._run_forward_passes(slot)
        if not isinstance(self._runner, PoolingRunner):
            for slot in self._slots:
                self._run_prompt_scores(slot)
            self._run_sampling()

    def _run_forward_passes(self, slot: int) -> None:
        for num_seqs in self._seq_counts:
            for num_tokens in [num_seqs, *(n for n in self._token_counts if n > num_seqs)]:
                share, rest = divmod(num_tokens, num_seqs)  # as many prefills as there can be
                self._step([(share + (seq < rest), _PLAIN) for seq in range(num_seqs)], slot)
                self._step([(num_tokens - num_seqs + 1, _PLAIN), *_decodes(num_seqs - 1)], slot)

    def _run_prompt_scores(self, slot: int) -> None:
        for num_tokens, scored, top_n in product(*[self._token_counts] * 2, self._top_counts):
            if scored <= num_tokens:
                scoring = replace(_PLAIN, prompt_logprobs=top_n)
                self._step([(num_tokens, scoring)], slot, prompt_len=scored + 1)

    def _run_sampling(self) -> None:
        for num_seqs, scored, top_n in product(*[self._seq_counts] * 2, self._top_counts):
            if scored <= num_seqs:
                scoring = replace(_EVERY_STAGE, logprobs=top_n)
                self._step([(1, scoring)] * scored + _decodes(num_seqs - scored), NO_ADAPTER)

    def _step(self, seqs: list[tuple[int, SamplingSpec]], slot: int, prompt_len: int = 1) -> None:
        """Each sequence comes with its number of tokens."""
        new_rows = [
            NewRow(row, [0] * prompt_len, prompt_len, 0, [0], spec, adapter_slot=slot)
            for row, (_, spec) in enumerate(seqs)
        ]
        self._runner.forward(StepPlan(list(range(len(seqs))), [n for n, _ in seqs], new_rows))
        self._runner.sample()
        self._runner.clear()


def _bucket_ends(ops: FixedShapeOps, limit: int) -> list[int]:
    """Both ends of each bucket, since a graph's size may lie between, and the least prefill."""
    buckets = [list(counts) for _, counts in groupby(range(1, limit + 1), ops.padded_rows)]
    return sorted({min(2, limit), *(end for counts in buckets for end in (counts[0], counts[-1]))})


def _decodes(count: int) -> list[tuple[int, SamplingSpec]]:
    return [(1, _PLAIN)] * count
