"""What differs between starting a model that generates and one that pools.

Making a role refuses what it cannot run, and reads no weights.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from paceline.config import EngineArgs, ModelConfig
from paceline.config.pooling import Pooling
from paceline.models import find_model
from paceline.models.checkpoint import Checkpoint
from paceline.models.formats import WeightFormat
from paceline.models.interface import Model
from paceline.models.loader import Loader
from paceline.models.pooling import find_pooling_model
from paceline.platforms.base import GraphSizes
from paceline.platforms.ops import Ops
from paceline.platforms.tensors import AttentionSpec
from paceline.sampling.custom import load_processor_classes
from paceline.sampling.sampler import Sampler
from paceline.worker.adapters import Adapters
from paceline.worker.memory import Limits
from paceline.worker.pooling import PoolingRunner
from paceline.worker.rows import RowWriter
from paceline.worker.runner import Runner


@dataclass(frozen=True)
class LoadedModel:
    attention_specs: list[AttentionSpec]
    rehearsal_runners: Sequence[Runner | PoolingRunner]  # the last takes the most memory
    make_runner: Callable[[int], Runner | PoolingRunner]  # given the cache's number of blocks
    adapters: Adapters | None = None


class GeneratingRole:
    def __init__(self, config: ModelConfig, args: EngineArgs, weight_format: WeightFormat) -> None:
        self._args, self._vocab_size = args, config.vocab_size
        self._build = find_model(config, args, weight_format)
        self._processors = load_processor_classes(args.logits_processors or [])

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

        def for_rehearsal(variant: Model) -> Runner:
            plain = Sampler(ops, rows.tables, self._vocab_size, args, [])
            return Runner(ops, variant, plain, rows, 1, GraphSizes())

        return LoadedModel(
            model.attention_specs,
            [for_rehearsal(variant) for variant in (model, adapted) if variant is not None],
            lambda num_blocks: Runner(ops, model, sampler, rows, num_blocks, graph_sizes, adapted),
            adapters,
        )


class PoolingRole:
    def __init__(
        self, config: ModelConfig, args: EngineArgs, weight_format: WeightFormat, pooling: Pooling
    ) -> None:
        self._weight_format, self._pooling = weight_format, pooling
        self._build = find_pooling_model(config, args, pooling)

    def load(
        self, ops: Ops, checkpoint: Checkpoint, dtype: str, limits: Limits, sizes: GraphSizes
    ) -> LoadedModel:
        model = self._build(Loader(ops, checkpoint, self._weight_format), limits.max_model_len)
        rows = RowWriter(ops, limits.max_num_seqs, limits.max_model_len, limits.block_size)

        def make_runner(num_blocks: int) -> PoolingRunner:
            return PoolingRunner(ops, model, self._pooling, rows, num_blocks)

        return LoadedModel(model.attention_specs, [make_runner(1)], make_runner)
