"""Made-up steps, which compile kernels and measure scratch memory. Their results are not read."""

from itertools import groupby, product

from msgspec.structs import replace

from paceline.config import EngineArgs
from paceline.config.drafter import MAX_STEP_DRAFTS, read_speculation
from paceline.messages import SamplingSpec
from paceline.platforms.base import GraphSizes
from paceline.platforms.fixed_shapes import FixedShapeOps
from paceline.worker.memory import Limits
from paceline.worker.outputs import SampledOutput
from paceline.worker.protocol import NO_ADAPTER, NewBlocks, NewRow, StepPlan
from paceline.worker.runner import Runner

_UNPADDED = 24  # a step outside graphs may fill part of a tile of 32, which takes other kernels
_PLAIN = SamplingSpec(seed=0, max_tokens=1)
_EVERY_STAGE = replace(
    _PLAIN,
    temperature=1.0,
    top_p=0.9,
    repetition_penalty=1.1,
    allowed_token_ids=(0,),
    logit_bias={0: 1.0},
)


class DummySteps:
    """All of their positions lie in block 0, so a cache of one block is enough."""

    def __init__(self, runner: Runner, limits: Limits, args: EngineArgs, vocab_size: int) -> None:
        self._runner, self._limits = runner, limits
        self._slots = [NO_ADAPTER, 0] if args.enable_lora else [NO_ADAPTER]
        self._top_n = vocab_size if args.max_logprobs < 0 else min(args.max_logprobs, vocab_size)
        self._max_drafts = self._draft_context = 0
        if (speculation := read_speculation(args)) is not None:
            self._draft_context = min(limits.max_model_len, speculation.max_context)
            self._max_drafts = min(speculation.max_length, self._draft_context - 2)

    def run_largest(self) -> None:
        """The profile run: a full token budget over all rows, with every sampling stage."""
        limits = self._limits
        if self._runner.media is not None:
            self._runner.media.run_largest()
        costliest = replace(_EVERY_STAGE, logprobs=self._top_n, prompt_logprobs=self._top_n)
        self._run_prompts(limits.max_num_batched_tokens, limits.max_num_seqs, costliest)
        self._run_drafts(limits.max_num_seqs, costliest)

    def run_every_size(self, sizes: GraphSizes) -> None:
        """The warm-up: steps that need, between them, every kernel that serving will.

        Long prompts come first, since their kernels take longest to compile.
        """
        lengths = {min(size, self._limits.max_model_len) for size in sizes.mixed}
        for size in sorted(lengths, reverse=True):
            self._run_prompts(size, 1, _PLAIN)
        self.run_largest()
        counts = {min(size, self._limits.max_num_seqs) for size in (*sizes.decode, _UNPADDED)}
        for size in sorted(counts):
            self._run_prompts(size, size, _PLAIN)
            self._run_drafts(size, _PLAIN)

    def run_every_bucket(self, ops: FixedShapeOps) -> None:
        """A step of every padded shape. They are only traced, so they need not fit the context."""
        token_counts = _bucket_ends(ops, self._limits.max_num_batched_tokens)
        seq_counts, top_counts = _bucket_ends(ops, self._limits.max_num_seqs), {0, self._top_n}
        for slot, num_seqs in product(self._slots, seq_counts):
            for num_tokens in [num_seqs, *(n for n in token_counts if n > num_seqs)]:
                # As many prefills as there can be, and then as few.
                share, rest = divmod(num_tokens, num_seqs)
                even = [share + (seq < rest) for seq in range(num_seqs)]
                for counts in (even, [num_tokens - num_seqs + 1] + [1] * (num_seqs - 1)):
                    self._run(_plan(counts, [_PLAIN] * num_seqs, slot=slot))
        if not isinstance(self._runner.output, SampledOutput):
            return
        for slot, total, scored, top_n in product(self._slots, *[token_counts] * 2, top_counts):
            if scored <= total:
                self._run(
                    _plan([total], [replace(_PLAIN, prompt_logprobs=top_n)], scored + 1, slot)
                )
        for total, scored, top_n in product(seq_counts, seq_counts, top_counts):
            if scored <= total:
                scoring = [replace(_EVERY_STAGE, logprobs=top_n)] * scored
                self._run(_plan([1] * total, scoring + [_PLAIN] * (total - scored)))

    def _run_prompts(self, num_tokens: int, num_seqs: int, sampling: SamplingSpec) -> None:
        count = min(-(-num_tokens // num_seqs), self._limits.max_model_len)
        plan = _plan([count] * num_seqs, [sampling] * num_seqs, count)
        plan.proposals = [int(count + 2 <= self._draft_context)] * num_seqs
        self._run(plan)

    def _run_drafts(self, num_seqs: int, sampling: SamplingSpec) -> None:
        """A step that makes as many drafts as there can be, and one that checks them."""
        spare = min(self._limits.max_num_batched_tokens - num_seqs, MAX_STEP_DRAFTS)
        total = min(self._max_drafts * num_seqs, spare)
        if total > 0:
            first = _plan([1] * num_seqs, [sampling] * num_seqs)
            first.proposals = drafts = [(total + seq) // num_seqs for seq in range(num_seqs)]
            counts = [1 + count for count in drafts]
            self._run(first, StepPlan(first.rows, counts, drafts=drafts, proposals=[0] * num_seqs))

    def _run(self, *plans: StepPlan) -> None:
        for plan in plans:
            self._runner.forward(plan)
            self._runner.sample()
        self._runner.clear()


def _plan(
    counts: list[int], specs: list[SamplingSpec], prompt_len: int = 1, slot: int = NO_ADAPTER
) -> StepPlan:
    """A step in which every sequence is new."""
    new_rows = [
        NewRow(row, [0] * prompt_len, prompt_len, 0, spec, slot) for row, spec in enumerate(specs)
    ]
    new_blocks = [NewBlocks(new.row, 0, 0, (0,)) for new in new_rows]  # a write may need compiling
    return StepPlan(list(range(len(counts))), counts, new_rows, new_blocks, [0] * len(counts))


def _bucket_ends(ops: FixedShapeOps, limit: int) -> list[int]:
    """Both ends of each bucket, since a graph's size may lie between, and the least prefill."""
    buckets = [list(counts) for _, counts in groupby(range(1, limit + 1), ops.padded_rows)]
    return sorted({min(2, limit), *(end for counts in buckets for end in (counts[0], counts[-1]))})
