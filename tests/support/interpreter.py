"""The GPU platform's kernels on host memory, for Triton's interpreter and its cross-compiler."""

from dataclasses import replace

import torch
import triton
from triton.language import core
from triton.runtime import interpreter

from paceline.platforms.gpu.latent import GpuLatentOps
from paceline.platforms.gpu.launcher import Chip, Launcher
from paceline.platforms.gpu.media import GpuMediaOps
from paceline.platforms.gpu.memory import GpuLayoutOps
from paceline.platforms.gpu.model import GpuModelOps
from paceline.platforms.gpu.rocm import FnuzLayoutOps
from paceline.platforms.gpu.sampling import GpuSamplingOps
from paceline.platforms.ops import Ops
from paceline.platforms.reference.memory import ReferenceMemoryOps

SMALL_CHIP = Chip(
    num_processors=4, shared_memory=227 * 1024, dependent_launch=False, copies_tiles=True
)


def _spare_idle_work():
    """Much of the interpreter's time goes to two things that change no result.

    It patches Triton's language again at every call of a helper, and it works out overflow checks
    that only its debug mode looks at.
    """
    builder, launch, patched = (
        interpreter.interpreter_builder,
        interpreter.GridExecutor.__call__,
        set(),
    )
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)

    def launch_afresh(executor, *args, **kwargs):
        patched.clear()
        return launch(executor, *args, **kwargs)

    def call_helper(helper, *args, **kwargs):
        if helper.fn.__module__ not in patched:
            patched.add(helper.fn.__module__)
            interpreter._patch_lang(helper.fn)
        return helper.rewrite()(*args, **kwargs)

    interpreter.GridExecutor.__call__ = launch_afresh
    interpreter.InterpretedFunction.__call__ = call_helper


def _defer_tuple_types():
    """Each tensor's shape is a tuple, whose type is spelled out at once and seldom read."""
    set_up, get_field = core.tuple.__init__, core.tuple.__getattr__

    def set_up_lazily(self, args, type=None):
        if type is None:
            self.values = list(args)
        else:
            set_up(self, args, type)

    def get_type_or_field(self, name):
        if name != "type":
            return get_field(self, name)
        self.type = core._type_for_tuple_values(self.values)
        return self.type

    core.tuple.__init__, core.tuple.__getattr__ = set_up_lazily, get_type_or_field


def _remember_numpy_types():
    """The interpreter builds a table of all types for each one that it looks up."""
    look_up, known = interpreter._get_np_dtype, {}

    def look_up_once(dtype):
        name = dtype.scalar.name
        if name not in known:
            known[name] = look_up(dtype)
        return known[name]

    interpreter._get_np_dtype = look_up_once


def _make_comparisons_boolean():
    """A comparison's result keeps its operands' type there, which Triton 3.9 refuses as a mask."""
    builder = interpreter.InterpreterBuilder
    operate = builder.binary_op

    def binary_op(self, left, right, op):
        result = operate(self, left, right, op)
        if result.data.dtype == bool:
            result.dtype = core.int1
        return result

    builder.binary_op = binary_op


if triton.knobs.runtime.interpret:
    _make_comparisons_boolean()
    _spare_idle_work()
    _defer_tuple_types()
    _remember_numpy_types()


class InterpretedOps(
    GpuLayoutOps, ReferenceMemoryOps, GpuModelOps, GpuSamplingOps, GpuMediaOps, GpuLatentOps, Ops
):
    def __init__(self, dtype, launcher=None):
        super().__init__(dtype)
        self._cache_dtype = dtype
        self._launcher = launcher or Launcher(SMALL_CHIP)

    def fetch(self, *tensors):
        return super().fetch(*(t.float() if t.is_floating_point() else t for t in tensors))

    def logits(self, x, weight, **fused):
        # Only a GPU's BLAS widens its result, so keep to as many rows as our own kernels take.
        most = 16 if self._launcher.chip.shared_memory >= SMALL_CHIP.shared_memory else 1
        if len(x) > most:
            return torch.cat([self.logits(part, weight, **fused) for part in x.split(most)])
        return super().logits(x, weight, **fused)


class InterpretedFnuzOps(FnuzLayoutOps, InterpretedOps):
    pass
