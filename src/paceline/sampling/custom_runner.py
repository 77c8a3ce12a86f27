"""Drives custom logits processors, and keeps their failures away from the engine."""

import logging

import torch

from paceline.config import EngineArgs
from paceline.messages import SamplingSpec
from paceline.sampling.custom import BatchUpdate, LogitsProcessor, MoveDirectionality
from paceline.sampling.row import SamplingRow
from paceline.sampling_params import SamplingParams

logger = logging.getLogger(__name__)

_SHARED_FIELDS = (
    "seed max_tokens min_tokens temperature top_k top_p min_p presence_penalty frequency_penalty "
    "repetition_penalty logit_bias logprobs prompt_logprobs extra_args"
)


class ProcessorRunner:
    def __init__(
        self, classes: list[type[LogitsProcessor]], args: EngineArgs, device: torch.device
    ) -> None:
        self._classes = classes
        self._args = args
        self._device = device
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
        self._processors = [kind(self._args, self._device, False) for kind in self._classes]
        self._known: dict[SamplingRow, int] = {}  # the index that the processors have for each

    def _validate(self, row: SamplingRow) -> None:
        try:
            for kind in self._classes:
                kind.validate_params(_params(row.spec))
        except Exception as error:
            row.error = f"A logits processor refused the request: {error}"

    def _edit(self, batch: list[SamplingRow], seqs: list[int], logits: torch.Tensor) -> None:
        if not seqs:
            return
        update = self._rearrange([batch[seq] for seq in seqs])
        indices = torch.tensor(seqs, device=logits.device)
        edited = logits[indices]  # a copy, so a failure leaves the logits as they were
        for processor in self._processors:
            processor.update_state(update)
            edited = processor.apply(edited)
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
