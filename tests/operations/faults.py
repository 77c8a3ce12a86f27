"""Ways to break an engine from inside, at an exact point. Its processes import this."""

import gc
import itertools
import os
import resource
import signal
import time
from pathlib import Path

import numpy as np

from paceline.platforms.ops import Ops
from paceline.v1.sample.logits_processor import AdapterLogitsProcessor

_LEAD_UP_S = 0.6


def pid(worker):
    return os.getpid()


def arm(worker, sender, victim, number, step):
    """For `collective_rpc`: process `sender` signals `victim` as it launches its `step`th step.

    The steps up to it are slowed. A tiny model takes them in a few milliseconds, which on a busy
    machine is before the other requests have arrived, or their first masks.
    """
    forward, steps = worker.forward, itertools.count(1)

    def faulty(plan):
        if (count := next(steps)) < step:
            time.sleep(_LEAD_UP_S / step)
        elif count == step:
            os.kill(victim, number)
        forward(plan)

    if os.getpid() == sender:
        worker.forward = faulty


def fail(worker):
    raise KeyError("on cue")


def die(worker):
    os.kill(os.getpid(), signal.SIGKILL)


def cue(fault, at, **settings):
    """`extra_args` for a request that causes `fault` when it has `at` tokens."""
    return {"fault": fault, "at": at, **settings}


class Saboteur(AdapterLogitsProcessor):
    """With `once`, a path, a fault happens only if that file does not exist yet."""

    ops = None

    def __init__(self, *args):
        super().__init__(*args)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        Saboteur.ops = Saboteur.ops or next(o for o in gc.get_objects() if issubclass(type(o), Ops))

    def new_req_logits_processor(self, params):
        script = params.extra_args or {}

        def edit(output, logits):
            if len(output) == script["at"] and _is_first(script.get("once")):
                getattr(self, script["fault"])(script, logits)
            return logits

        return edit if script else None

    def hang(self, script, logits):
        time.sleep(600)

    def compute(self, script, logits):
        end = time.monotonic() + script["seconds"]
        while time.monotonic() < end:
            pass

    def wild_write(self, script, logits):
        """The platform's own masking kernel writes to a row that lies terabytes away."""
        vocab = len(logits)
        row, bans = np.array([2**31 - 1], np.int32), np.zeros((1, -(-vocab // 32)), np.int32)
        self.ops.mask_logits(self.ops.zeros((1, vocab), np.float32), row, bans)

    def device_assert(self, script, logits):
        """That kernel again, with Triton's checks on, over a grid whose last offset overflows."""
        import torch

        from paceline.platforms.gpu.kernels.logits import mask

        row = torch.zeros(1, dtype=torch.int32, device=logits.device)
        allowed = torch.full((len(logits),), -1, dtype=torch.int32, device=logits.device)
        mask[1, 2**15 + 1](logits, row, allowed, len(logits), 2**16, debug=True, num_warps=32)


def _is_first(marker):
    if marker is None:
        return True
    if Path(marker).exists():
        return False
    Path(marker).touch()
    return True
