"""What differs between starting a model that generates and one that pools.

Making a role refuses what it cannot run, and reads no weights.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from paceline.config import EngineArgs, ModelConfig
from paceline.config.drafter import read_speculation
from paceline.config.pooling import Pooling
from paceline.exceptions import ConfigError
from paceline.models import FoundModel
from paceline.models.checkpoint import Checkpoint
from paceline.models.interface import Model, PoolingModel
from paceline.platforms.base import GraphSizes
from paceline.platforms.ops import Ops
from paceline.platforms.tensors import AttentionSpec, BatchShape, Tensor
from paceline.sampling.custom import load_processor_classes
from paceline.sampling.sampler import Sampler
from paceline.speculation.loading import Drafter, Target, find_drafter
from paceline.speculation.proposer import Context, Pass
from paceline.speculation.speculator import Speculator
from paceline.worker.adapters import Adapters
from paceline.worker.graphs import GraphDispatcher
from paceline.worker.memory import Limits
from paceline.worker.pooling import PoolingRunner
from paceline.worker.rows import RowWriter
from paceline.worker.runner import Runner
from paceline.worker.step_runner import StepRunner


@dataclass(frozen=True)
class LoadedModel:
    attention_specs: list[AttentionSpec]
    rehearsal_runners: Sequence[StepRunner]  # the last takes the most memory
    make_runner: Callable[[int], StepRunner]  # given the cache's number of blocks
    adapters: Adapters | None = None


class GeneratingRole:
    def __init__(self, config: ModelConfig, args: EngineArgs, found: FoundModel[Model]) -> None:
        self._args, self._vocab_size, self._build = args, config.vocab_size, found.load
        self._processors = load_processor_classes(args.logits_processors or [])
        self._load_drafter = None
        if (speculation := read_speculation(args)) is not None:
            self._load_drafter = find_drafter(speculation, config, found.network is not None)

    def load(
        self, ops: Ops, checkpoint: Checkpoint, dtype: str, limits: Limits, sizes: GraphSizes
    ) -> LoadedModel:
        args = self._args
        model = self._build(ops, checkpoint, dtype, limits.max_model_len)
        rows = RowWriter(ops, limits.max_num_seqs, limits.max_model_len, limits.block_size)
        sampler = Sampler(ops, rows.tables, self._vocab_size, args, self._processors)
        adapters = Adapters(ops, model, args, limits, sizes, dtype) if args.enable_lora else None
        adapted = adapters.model if adapters else None
        graph_sizes = GraphSizes() if args.enforce_eager or not model.is_recordable else sizes
        drafter = None
        if self._load_drafter is not None:
            budget, padded = limits.max_num_batched_tokens, limits.largest_step(sizes)
            target = Target(ops, model, dtype, limits.max_model_len, budget, padded)
            drafter = self._load_drafter(target)

        def make_runner(num_blocks: int) -> Runner:
            speculator = _speculator(ops, drafter, rows, num_blocks, graph_sizes)
            return Runner(ops, model, sampler, rows, num_blocks, graph_sizes, adapted, speculator)

        def for_rehearsal(variant: Model) -> Runner:
            plain = Sampler(ops, rows.tables, self._vocab_size, args, [])
            speculator = _speculator(ops, drafter, rows, 1, GraphSizes())
            return Runner(ops, variant, plain, rows, 1, GraphSizes(), None, speculator)

        return LoadedModel(
            [*model.attention_specs, *(drafter.attention_specs if drafter else ())],
            [for_rehearsal(variant) for variant in (model, adapted) if variant is not None],
            make_runner,
            adapters,
        )


def _speculator(
    ops: Ops, drafter: Drafter | None, rows: RowWriter, num_blocks: int, sizes: GraphSizes
) -> Speculator | None:
    if drafter is None:
        return None

    def record(run: Callable[[BatchShape], Tensor]) -> Pass:
        return GraphDispatcher(ops, sizes, rows.num_rows, run).run

    context = Context(ops, rows.tables, rows.num_rows, num_blocks, record)
    return Speculator(context, drafter.make_proposer(context))


class PoolingRole:
    def __init__(self, args: EngineArgs, pooling: Pooling, found: FoundModel[PoolingModel]) -> None:
        if args.speculates:
            raise ConfigError(
                f"{args.model} gives embeddings or scores, so it has no tokens to speculate on. "
                "Leave out speculative_config."
            )
        self._pooling, self._build = pooling, found.load

    def load(
        self, ops: Ops, checkpoint: Checkpoint, dtype: str, limits: Limits, sizes: GraphSizes
    ) -> LoadedModel:
        model = self._build(ops, checkpoint, dtype, limits.max_model_len)
        rows = RowWriter(ops, limits.max_num_seqs, limits.max_model_len, limits.block_size)

        def make_runner(num_blocks: int) -> PoolingRunner:
            return PoolingRunner(ops, model, self._pooling, rows, num_blocks)

        return LoadedModel(model.attention_specs, [make_runner(1)], make_runner)
