"""Made-up steps over a cache of one block, to compile kernels and to measure scratch memory."""

from paceline.config import EngineArgs
from paceline.config.drafter import MAX_STEP_DRAFTS, read_speculation
from paceline.messages import SamplingSpec
from paceline.platforms.base import GraphSizes
from paceline.worker.memory import Limits
from paceline.worker.protocol import NewRow, StepPlan
from paceline.worker.step_runner import StepRunner

_PLAIN = SamplingSpec(seed=0, max_tokens=1)


class Rehearsal:
    def __init__(
        self, runner: StepRunner, limits: Limits, args: EngineArgs, vocab_size: int
    ) -> None:
        self._runner = runner
        self._limits = limits
        self._max_drafts = self._draft_context = 0
        if (speculation := read_speculation(args)) is not None:
            self._draft_context = min(limits.max_model_len, speculation.max_context)
            self._max_drafts = min(speculation.max_length, self._draft_context - 2)
        top_n = vocab_size if args.max_logprobs < 0 else min(args.max_logprobs, vocab_size)
        self._costliest = SamplingSpec(
            seed=0,
            max_tokens=1,
            temperature=1.0,
            top_p=0.9,
            repetition_penalty=1.1,
            allowed_token_ids=(0,),
            logprobs=top_n,
            prompt_logprobs=top_n,
        )

    def run_largest(self) -> None:
        """A full token budget over as many sequences as can run, with every sampling stage."""
        limits = self._limits
        self._run(limits.max_num_batched_tokens, limits.max_num_seqs, self._costliest)
        self._run_drafts(limits.max_num_seqs, self._costliest)

    def run_every_size(self, sizes: GraphSizes) -> None:
        self.run_largest()
        for size in sorted({min(size, self._limits.max_num_seqs) for size in sizes.decode}):
            self._run(size, size, _PLAIN)
            self._run_drafts(size, _PLAIN)
        for size in sorted({min(size, self._limits.max_model_len) for size in sizes.mixed}):
            self._run(size, 1, _PLAIN)

    def _run(self, num_tokens: int, num_seqs: int, sampling: SamplingSpec) -> None:
        count = min(-(-num_tokens // num_seqs), self._limits.max_model_len)
        proposals = [int(count + 2 <= self._draft_context)] * num_seqs
        self._play(self._prompts(count, sampling, proposals))

    def _run_drafts(self, num_seqs: int, sampling: SamplingSpec) -> None:
        """A step that makes as many drafts as there can be, and one that checks them."""
        spare = min(self._limits.max_num_batched_tokens - num_seqs, MAX_STEP_DRAFTS)
        total = min(self._max_drafts * num_seqs, spare)
        if total > 0:
            drafts = [(total + seq) // num_seqs for seq in range(num_seqs)]
            first = self._prompts(1, sampling, drafts)
            counts = [1 + count for count in drafts]
            self._play(first, StepPlan(first.rows, counts, drafts=drafts, proposals=first.drafts))

    def _prompts(self, count: int, sampling: SamplingSpec, proposals: list[int]) -> StepPlan:
        rows, blocks = list(range(len(proposals))), [0] * -(-count // self._limits.block_size)
        new_rows = [NewRow(row, [0] * count, count, 0, blocks, sampling) for row in rows]
        return StepPlan(rows, [count] * len(rows), new_rows, [], [0] * len(rows), proposals)

    def _play(self, *plans: StepPlan) -> None:
        for plan in plans:
            self._runner.forward(plan)
            self._runner.sample()
        self._runner.clear()
