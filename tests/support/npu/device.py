"""Tensors on the emulated device, and the queue that runs their ops."""

import functools
import inspect
import math
import weakref

import torch

from tests.support.npu import exchange, kernels, wheel
from tests.support.npu.chip import chip, require

aten = torch.ops.aten
_KERNELS = kernels.KERNELS
_SHAPE_FUNCTIONS = wheel.shape_functions(lambda: chip.code)
_WAITING_TAGS = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}


class Queue:
    """Ops run at once, but the host sees their copies only when it has waited for them."""

    def __init__(self):
        self.launched = self.awaited = 0
        self.copies = []  # (position, destination, values)
        self.capture = None  # a list of (op, args, kwargs, outputs) while a graph is captured
        self.captured_inputs = None

    def wait(self, reason, position=None):
        require(self.capture is None, f"{reason} waits for the device, inside a graph capture")
        position = self.launched if position is None else position
        if position > self.awaited:
            chip.waits[reason] += 1
            self.awaited = position
        while self.copies and self.copies[0][0] <= position:
            _, destination, values = self.copies.pop(0)
            destination.copy_(values)


queue = Queue()


class Block:
    """An allocation, which views share."""

    def __init__(self, size):
        self.is_pooled = queue.capture is not None
        if chip.live_bytes + size > chip.total_bytes:
            self.size = 0
            raise torch.OutOfMemoryError("NPU out of memory.")
        self.size = size
        chip.live_bytes += size
        chip.reserved_bytes = max(chip.reserved_bytes, chip.live_bytes)

    def __del__(self):
        chip.live_bytes -= self.size


class NpuTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, host, block=None):
        require(host.dtype != torch.float64, "the device has no float64")
        require(host.dtype != torch.bfloat16 or not chip.is_310p, "a 310P has no bfloat16")
        tensor = torch.Tensor._make_wrapper_subclass(
            cls,
            host.shape,
            host.stride(),
            host.storage_offset(),
            dtype=host.dtype,
            device=torch.device("npu", chip.index),
        )
        tensor.host, tensor.block = host, block or Block(host.untyped_storage().nbytes())
        return tensor

    def __repr__(self):
        return f"npu:{self.host!r}"

    def tolist(self):
        return self.cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return dispatch(op, args, kwargs or {})


def dispatch(op, args, kwargs):
    if op is aten._to_copy.default and kwargs.get("device", args[0].device).type == "cpu":
        host = garbage(args[0].shape, kwargs.get("dtype", args[0].dtype))
        return _transfer(host, args[0], kwargs.get("non_blocking", False))
    if op is aten.copy_.default and type(args[0]) is not type(args[1]) and args[1].ndim:
        return _transfer(*args, **kwargs)
    if kwargs.get("dtype") == torch.float64:  # torch_npu narrows it, with a warning
        kwargs = kwargs | {"dtype": torch.float32}
    if op is aten.empty_like.default:
        return _empty(args[0].shape, kwargs.get("dtype") or args[0].dtype)
    tensors = []
    kwargs = {name: value for name, value in kwargs.items() if name not in ("device", "pin_memory")}
    host_args, host_kwargs = _map(lambda t: tensors.append(t) or _host(t), (args, kwargs))
    if op.is_view or op is aten._unsafe_view.default:
        return _map(lambda view: NpuTensor(view, args[0].block), op(*host_args, **host_kwargs))
    _check(op, tensors, args)
    if queue.capture is None:
        queue.launched += 1
        results = execute(op, host_args, host_kwargs)
    else:
        results = _capture(op, host_args, host_kwargs, tensors)
    given = {id(_host(tensor)): tensor for tensor in tensors}
    return _map(lambda host: given[id(host)] if id(host) in given else NpuTensor(host), results)


def execute(op, args, kwargs):
    if op.namespace == "aten":
        return op(*args, **kwargs)
    if op.namespace == "c10d":
        return exchange.collective(op, args, kwargs)
    name = op._opname
    chip.calls[name] += 1
    expected = _map(_describe, _shapes(op, args, kwargs))
    results = _KERNELS[name](**_arguments(op, args, kwargs))
    assert _map(_describe, results) == expected, f"{name} should give {expected}"
    return results


def garbage(shape, dtype):
    """Fresh memory holds the worst that it could."""
    value = math.nan if dtype.is_floating_point else 1 if dtype.itemsize < 4 else 2**30
    return torch.full(shape, value, dtype=dtype)


def _check(op, tensors, args):
    require(not (chip.is_310p and chip.compiles_just_in_time), "a 310P would compile each shape")
    for tensor in tensors:
        require(isinstance(tensor, NpuTensor) or not tensor.ndim, f"{op} mixes cpu and npu tensors")
    if op.namespace == "aten":
        require(_has_kernel(op), f"{op} has no NPU kernel, and would fall back to the host")
        if op in (aten.index.Tensor, aten.index_put_.default):
            if any(index is not None and index.dtype == torch.bool for index in args[1]):
                queue.wait("a boolean index")
        elif _WAITING_TAGS.intersection(op.tags):
            queue.wait(str(op))


@functools.cache
def _has_kernel(op):
    is_composite = op.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeExplicitAutograd)
    names = op._opname, op._opname.removesuffix("_")  # an op in place may use the other's kernel
    return is_composite or not wheel.ATEN_KERNELS.isdisjoint(names)


def _transfer(destination, source, non_blocking=False):
    require(queue.capture is None, "a graph would not repeat a copy to or from the host")
    queue.launched += 1
    if isinstance(destination, NpuTensor):
        require(source.dtype != torch.bfloat16 or not chip.is_310p, "a 310P has no bfloat16")
        destination.host.copy_(source)
        non_blocking = non_blocking and getattr(source, "is_emulated_pinned", False)
    else:
        queue.copies.append((queue.launched, destination, source.host.clone()))
    if not non_blocking:
        queue.wait("a blocking copy")
    return destination


def _capture(op, args, kwargs, tensors):
    """Nothing runs, and the results hold garbage until a replay."""
    for tensor in tensors:
        if isinstance(tensor, NpuTensor) and not tensor.block.is_pooled:
            queue.captured_inputs.append(weakref.ref(tensor.block))
    if op.namespace == "c10d":
        queue.capture.append((op, args, kwargs, ()))
        return exchange.finished(op, args)
    if op._schema.is_mutable:
        queue.capture.append((op, args, kwargs, ()))
        return kwargs.get("out", args[0])
    results = _map(_laid_out_like, _shapes(op, args, kwargs))
    queue.capture.append((op, args, kwargs, results))
    return results


def replay(op, args, kwargs, outputs):
    fresh, kept = [], []
    _map(fresh.append, execute(op, args, kwargs))
    _map(kept.append, outputs)
    for output, values in zip(kept, fresh, strict=False):
        output.copy_(values)


def _laid_out_like(meta):
    return garbage([meta.untyped_storage().nbytes() // meta.itemsize], meta.dtype).as_strided(
        meta.shape, meta.stride()
    )


def _shapes(op, args, kwargs):
    args, kwargs = _map(lambda t: torch.empty_like(t, device="meta"), (args, kwargs))
    return (_SHAPE_FUNCTIONS[op._opname] if op.namespace == "npu" else op)(*args, **kwargs)


def _arguments(op, args, kwargs):
    """By name, with the schema's defaults. What the kernel does not emulate must be left alone."""
    schema = op._schema.arguments
    given = dict(zip((argument.name for argument in schema), args, strict=False)) | kwargs
    known = _parameters(op._opname)
    require(given.keys() <= known, f"{op}: {given.keys() - known} is not emulated")
    return {a.name: given.get(a.name, a.default_value) for a in schema if a.name in known}


@functools.cache
def _parameters(name):
    return inspect.signature(_KERNELS[name]).parameters.keys()


def _describe(tensor):
    return f"{tensor.dtype}{list(tensor.shape)}"


def _host(tensor):
    return tensor.host if isinstance(tensor, NpuTensor) else tensor


def _map(function, value):
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, tuple):
        return tuple(_map(function, item) for item in value)
    if isinstance(value, list):
        return [_map(function, item) for item in value]
    if isinstance(value, dict):
        return {name: _map(function, item) for name, item in value.items()}
    return value


def _empty(size, dtype=None, **options):
    return NpuTensor(garbage(size, dtype or torch.float32))


def _empty_strided(size, stride, dtype=None, **options):
    return NpuTensor(_laid_out_like(torch.empty_strided(size, stride, dtype=dtype, device="meta")))


def _arange(*bounds, dtype=None, **options):
    return NpuTensor(torch.arange(*bounds, dtype=dtype))


def _pin_memory(tensor):
    pinned = tensor.clone()
    pinned.is_emulated_pinned = True
    return pinned


@functools.cache
def register():
    """The result must be kept: registrations go with their libraries."""
    custom, factories = torch.library.Library("npu", "DEF"), torch.library.Library("aten", "IMPL")
    for name in _KERNELS:
        custom.define(wheel.SCHEMAS[name])
    factories.impl("empty.memory_format", _empty, "PrivateUse1")
    factories.impl("empty_strided", _empty_strided, "PrivateUse1")
    for name in ("arange", "arange.start", "arange.start_step"):
        factories.impl(name, _arange, "PrivateUse1")
    torch.Tensor.pin_memory = _pin_memory  # a backend in Python cannot have a host allocator
    return custom, factories
