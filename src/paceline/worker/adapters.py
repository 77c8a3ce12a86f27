"""LoRA adapters on their way from files, through host memory, to the device's slots."""

from functools import lru_cache

import torch

from paceline.config import EngineArgs
from paceline.exceptions import ConfigError, ModelLoadError
from paceline.messages import AdapterSpec
from paceline.models.decoder import Decoder
from paceline.models.lora.adapted import AdaptedDecoder
from paceline.models.lora.peft import Adapter
from paceline.platforms.base import GraphSizes
from paceline.platforms.ops import Ops
from paceline.worker.memory import Limits


class Adapters:
    def __init__(
        self,
        ops: Ops,
        base: object,
        args: EngineArgs,
        limits: Limits,
        sizes: GraphSizes,
        dtype: str,
    ) -> None:
        if not isinstance(base, Decoder):
            raise ConfigError(
                f"{args.model} runs through transformers, where enable_lora is not supported. "
                "Merge the adapter into the model with PEFT's merge_and_unload."
            )
        self.model = AdaptedDecoder(
            ops,
            base,
            getattr(torch, dtype),
            num_slots=args.max_loras,
            max_rank=args.max_lora_rank,
            max_tokens=limits.largest_step(sizes),
        )
        self._read = lru_cache(args.max_cpu_loras or args.max_loras)(self.model.reader.read)

    def load(self, spec: AdapterSpec, slot: int | None) -> None:
        try:
            adapter: Adapter = self._read(spec)
        except ModelLoadError as error:
            message = f"The adapter {spec.name!r} cannot be loaded. {error}"
            raise ModelLoadError(message.encode(errors="replace").decode()) from None
        if slot is not None:
            self.model.fill_slot(slot, adapter)
