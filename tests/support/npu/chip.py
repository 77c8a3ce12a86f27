"""The emulated chip's state, which tests may read and set."""

import os
from collections import Counter
from dataclasses import dataclass, field


class Refused(RuntimeError):
    """The real device or its libraries would not take this."""


def require(condition, rule):
    if not condition:
        raise Refused(rule)


@dataclass
class Chip:
    code: int = int(os.environ.get("EMULATED_SOC_CODE", "223"))
    num_devices: int = 16
    index: int = 0
    total_bytes: int = 4 * 2**30
    live_bytes: int = 0
    reserved_bytes: int = 0
    compiles_just_in_time: bool = True
    calls: Counter = field(default_factory=Counter)  # custom ops, and "replay"
    waits: Counter = field(default_factory=Counter)  # what made the host wait for the device

    @property
    def is_310p(self):
        return self.code < 220

    @property
    def is_like_a2(self):
        return 220 <= self.code < 250 or self.code == 270


chip = Chip()
