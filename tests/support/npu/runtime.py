"""`torch.npu`: devices, streams, events, memory and graphs."""

import contextlib
import inspect
import sys
import weakref

from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from tests.support.npu import device, exchange, wheel
from tests.support.npu.chip import chip, require
from tests.support.npu.device import queue

_MAX_GRAPHS = 2048  # each takes a stream
_UPDATABLE = "npu_fused_infer_attention_score"
_graphs = weakref.WeakSet()


def is_available():
    return chip.num_devices > 0


def device_count():
    return chip.num_devices


def current_device():
    return chip.index


def set_device(device):
    require(0 <= device < chip.num_devices, f"there is no device {device}")
    chip.index = device


def get_soc_version():
    return chip.code


def get_device_name():
    names = {code: name for name, code in wheel.soc_codes().items()}
    return f"emulated {names.get(chip.code, chip.code)}"


def set_compile_mode(jit_compile=False):
    chip.compiles_just_in_time = jit_compile


def synchronize():
    queue.wait("synchronize")


def mem_get_info():
    return chip.total_bytes - chip.reserved_bytes, chip.total_bytes


def memory_reserved():
    return chip.reserved_bytes


def empty_cache():
    require(queue.capture is None, "the cache cannot be emptied inside a graph capture")
    chip.reserved_bytes = chip.live_bytes


class Stream:
    def __init__(self, device=None):
        self.capture = None


_streams = [Stream()]


def current_stream():
    return _streams[-1]


@contextlib.contextmanager
def stream(stream):
    _streams.append(stream)
    queue.capture = stream.capture
    try:
        yield
    finally:
        _streams.pop()
        queue.capture = current_stream().capture


class Event:
    _position = 0

    def record(self):
        self._position = queue.launched

    def synchronize(self):
        queue.wait("an event", self._position)


def graph_pool_handle():
    return 0, 1


class NPUGraph:
    def __init__(self):
        self.auto_dispatch_capture = False
        self._calls, self._inputs, self._last_replay, self._is_updated = [], [], 0, False

    def capture_begin(self, pool=None, capture_error_mode="global"):
        require(current_stream() is not _streams[0], "the default stream cannot be captured")
        require(queue.capture is None, "captures cannot nest")
        _graphs.add(self)
        require(len(_graphs) <= _MAX_GRAPHS, "the device has run out of streams")
        queue.capture = current_stream().capture = self._calls
        queue.captured_inputs = self._inputs

    def capture_end(self):
        require(queue.capture is self._calls, "a capture must end on the stream that it began on")
        queue.capture = current_stream().capture = queue.captured_inputs = None

    def update(self, cpu_update_input):
        require(self.auto_dispatch_capture, "updates need auto_dispatch_capture")
        require(self._last_replay <= queue.awaited, "the graph is updated while it may be running")
        calls = self._updatable()
        require(len(cpu_update_input) in (1, len(calls)), "one update is needed for each call")
        for index, kwargs in enumerate(calls):
            changes = cpu_update_input[index % len(cpu_update_input)]
            kwargs.update({name: value for name, value in changes.items() if name in kwargs})
        self._is_updated = True

    def replay(self):
        require(queue.capture is None, "a graph cannot be replayed inside a capture")
        require(all(block() for block in self._inputs), "the graph reads memory that was freed")
        if self.auto_dispatch_capture and self._updatable():
            require(self._is_updated, "the graph would wait for its update for ever")
        for call in self._calls:
            device.replay(*call)
        chip.calls["replay"] += 1
        queue.launched += 1
        self._last_replay, self._is_updated = queue.launched, False

    def _updatable(self):
        return [kwargs for op, _, kwargs, _ in self._calls if op._opname == _UPDATABLE]


_on_stream = stream


@contextlib.contextmanager
def graph(
    npu_graph, pool=None, stream=None, auto_dispatch_capture=False, capture_error_mode="global"
):
    synchronize()
    npu_graph.auto_dispatch_capture = auto_dispatch_capture
    with _on_stream(stream or Stream()):
        npu_graph.capture_begin(pool, capture_error_mode)
        try:
            yield
        finally:
            npu_graph.capture_end()


def is_initialized():
    return True


def manual_seed_all(seed):
    """`torch.manual_seed` asks for this and the next."""


def _is_in_bad_fork():
    return False


def install():
    module = sys.modules[__name__]
    for name, value in vars(module).items():
        if getattr(value, "__module__", None) == __name__ and name[0] != "_" and name != "install":
            members = vars(value).items() if inspect.isclass(value) else [(name, value)]
            for member, function in members:
                if inspect.isfunction(function) and (member[0] != "_" or member == "__init__"):
                    wheel.check_signature(function)
    _setup_privateuseone_for_python_backend("npu", module)
    device.register()
    exchange.register()
    return module
