"""Drives custom logits processors, and keeps their failures away from the engine."""

import logging

import torch

from paceline.compat import slot_processors
from paceline.config import EngineArgs
from paceline.messages import SamplingSpec
from paceline.sampling.custom import (
    BatchUpdate,
    LogitsProcessor,
    MoveDirectionality,
    ProcessorClass,
)
from paceline.sampling.custom_slots import Slots
from paceline.sampling.row import SamplingRow
from paceline.sampling_params import SamplingParams

logger = logging.getLogger(__name__)

_SHARED_FIELDS = (
    "seed max_tokens min_tokens temperature top_k top_p min_p presence_penalty frequency_penalty "
    "repetition_penalty logit_bias logprobs prompt_logprobs extra_args"
)


class ProcessorRunner:
    def __init__(
        self,
        classes: list[ProcessorClass],
        args: EngineArgs,
        device: torch.device,
        tokens_shape: tuple[int, ...],
        vocab_size: int,
    ) -> None:
        self._classes = classes
        self._args = args
        self._device = device
        uses_slots = any(issubclass(kind, slot_processors.LogitsProcessor) for kind in classes)
        self._slots = Slots(args, device, tokens_shape, vocab_size) if uses_slots else None
        self._restart()

    def apply(self, batch: list[SamplingRow], logits: torch.Tensor) -> torch.Tensor:
        """Edit the logits of the rows that draw. A row that makes a processor fail gets `error`."""
        for row in batch:
            if row.draws and row not in self._known:
                self._validate(row)
        seqs = [seq for seq, row in enumerate(batch) if row.draws and row.error is None]
        try:
            self._edit(batch, seqs, logits)
        except Exception:
            for seq in seqs:  # one at a time, to find whose fault it was
                self._restart()
                try:
                    self._edit(batch, [seq], logits)
                except Exception as error:
                    logger.exception("A logits processor failed")
                    batch[seq].error = f"A logits processor failed: {error!r}"
            self._restart()
        return logits

    def _restart(self) -> None:
        if self._slots is not None:
            self._slots.clear()
        self._processors = [*map(self._make, self._classes)]
        self._known: dict[SamplingRow, int] = {}  # the index that the processors have for each

    def _make(self, kind: ProcessorClass) -> LogitsProcessor | slot_processors.LogitsProcessor:
        if issubclass(kind, LogitsProcessor):
            return kind(self._args, self._device, False)
        assert self._slots is not None
        return kind(self._slots.config, self._slots.states)

    def _validate(self, row: SamplingRow) -> None:
        try:
            for kind in self._classes:
                kind.validate_params(_params(row.spec))
        except Exception as error:
            row.error = f"A logits processor refused the request: {error}"

    def _edit(self, batch: list[SamplingRow], seqs: list[int], logits: torch.Tensor) -> None:
        if not seqs:
            return
        rows = [batch[seq] for seq in seqs]
        update = self._rearrange(rows)
        added, context = self._slots.advance(rows) if self._slots else ({}, None)
        indices = torch.tensor(seqs, device=logits.device)
        edited = logits[indices]  # a copy, so a failure leaves the logits as they were
        for processor in self._processors:
            if isinstance(processor, LogitsProcessor):
                processor.update_state(update)
                edited = processor.apply(edited)
                continue
            for row, slot in added.items():
                processor.add_request(slot, _params(row.spec))
            if added:
                processor.apply_staged_writes()
            assert context is not None
            edited = processor.apply(edited, context)
        logits.index_copy_(0, indices, edited.to(logits.dtype))

    def _rearrange(self, rows: list[SamplingRow]) -> BatchUpdate | None:
        """Describe the change from the last batch to `rows`, keeping each row's state."""
        wanted = {row: index for index, row in enumerate(rows)}
        if wanted == self._known:
            return None
        removed = [index for row, index in self._known.items() if row not in wanted]
        place = {row: index for row, index in self._known.items() if row in wanted}
        vacant = iter(sorted(set(range(len(rows) + len(place))) - set(place.values())))
        added = []
        for row in rows:
            if row not in place:
                place[row] = next(vacant)
                added.append((place[row], _params(row.spec), row.prompt, row.output))
        holder = {index: row for row, index in place.items()}
        moved = []
        for row, target in wanted.items():
            if (source := place[row]) == target:
                continue
            del holder[source]
            if displaced := holder.get(target):
                holder[source], place[displaced] = displaced, source
            holder[target] = row
            kind = MoveDirectionality.SWAP if displaced else MoveDirectionality.UNIDIRECTIONAL
            moved.append((source, target, kind))
        self._known = wanted
        return BatchUpdate(len(rows), removed, added, moved)


def _params(spec: SamplingSpec) -> SamplingParams:
    params = SamplingParams()
    for name in _SHARED_FIELDS.split():
        setattr(params, name, getattr(spec, name))
    params.stop_token_ids = list(spec.stop_token_ids)
    return params
