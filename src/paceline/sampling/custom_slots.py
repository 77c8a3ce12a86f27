"""Keeps the tables that logits processors of the slot interface read."""

from types import SimpleNamespace

import numpy as np
import torch

from paceline.compat.slot_processors import LogitsContext, LogitsProcRequestState, SlotTable
from paceline.config import EngineArgs
from paceline.sampling.row import SamplingRow


class Slots:
    """The row tables cannot serve, since on most platforms they are not torch's tensors."""

    def __init__(
        self, args: EngineArgs, device: torch.device, shape: tuple[int, ...], vocab_size: int
    ) -> None:
        """`shape` is that of the row tables' tokens: [rows, max_model_len + 1]."""
        count, width = shape
        # NumPy's zeros take no host memory until they are written.
        tables = [
            SlotTable(torch.from_numpy(np.zeros(size, np.int32)).to(device))
            for size in (shape, count, count, count)
        ]
        self.states = LogitsProcRequestState(device, count, vocab_size, *tables)
        options = vars(args) | {"max_model_len": width - 1, "speculative_config": None}
        self.config = SimpleNamespace(**options, model_config=SimpleNamespace(**options))
        self._slots: dict[SamplingRow, int] = {}

    def clear(self) -> None:
        self._slots = {}

    def advance(self, rows: list[SamplingRow]) -> tuple[dict[SamplingRow, int], LogitsContext]:
        """Returns the rows that have been given a slot, and the context for their logits.

        A row keeps its slot while it is in every call, and gains one token between two calls.
        """
        states, tokens = self.states, self.states.all_token_ids.gpu
        kept = {row: self._slots[row] for row in rows if row in self._slots}
        vacant = sorted(set(range(len(rows))) - set(kept.values()))
        added = dict(zip([row for row in rows if row not in kept], vacant, strict=False))
        self._slots = kept | added
        for row, slot in added.items():
            known = torch.tensor(row.prompt + row.output)
            tokens[slot, : len(known)] = known
            states.prompt_len.gpu[slot], states.prefill_len.gpu[slot] = len(row.prompt), len(known)
        lines = [
            (self._slots[row], len(row.prompt) + len(row.output), (row.output or row.prompt)[-1])
            for row in rows
        ]
        on_host = np.array(lines, np.int32).T.copy()
        slots, lengths, last = torch.tensor(on_host, device=states.device)
        positions = lengths.long() - 1
        tokens[slots, positions], states.total_len.gpu[slots] = last, lengths
        firsts = torch.zeros_like(slots)
        return added, LogitsContext(slots, on_host[0], slots, firsts, last, positions, on_host[1])
