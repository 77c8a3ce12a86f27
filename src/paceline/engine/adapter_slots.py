"""Which LoRA adapter is in which of the device's slots, and how many sequences are using it."""

from collections.abc import Callable

from paceline.messages import AdapterSpec


class AdapterSlots:
    def __init__(self, count: int, fill: Callable[[int, AdapterSpec], None]) -> None:
        self._fill = fill
        self._adapters: list[AdapterSpec | None] = [None] * count
        self.num_users = [0] * count
        self._idle = dict.fromkeys(range(count))  # least recently used first

    def has_room_for(self, adapter: AdapterSpec) -> bool:
        return bool(self._idle) or adapter in self._adapters

    def place(self, adapter: AdapterSpec) -> int:
        """The slot that now has the adapter. A ModelLoadError leaves every slot as it was."""
        if adapter not in self._adapters:
            slot = next(iter(self._idle))
            self._fill(slot, adapter)
            self._adapters[slot] = adapter
        return self._adapters.index(adapter)

    def hold(self, slot: int) -> None:
        self.num_users[slot] += 1
        self._idle.pop(slot, None)

    def release(self, slot: int) -> None:
        self.num_users[slot] -= 1
        if not self.num_users[slot]:
            self._idle[slot] = None
