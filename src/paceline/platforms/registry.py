"""The platforms by name. One is imported only when it is chosen."""

import logging
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import torch

from paceline import plugins
from paceline.exceptions import ConfigError, install_command
from paceline.platforms.base import Platform

logger = logging.getLogger(__name__)

# Google's PCI vendor id, and its device ids for TPU v2 and v3, v4, v5p, v5e, v6e and 7x.
_GOOGLE, _TPUS = "0x1ae0", ("0x0027", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076")


class _BuiltIn(NamedTuple):
    path: str
    is_detected: Callable[[], bool]  # quick, and imports no vendor's library
    cure: str = ""  # for a missing library


def _has_cuda() -> bool:
    return torch.version.cuda is not None and torch.cuda.is_available()


def _has_rocm() -> bool:
    return torch.version.hip is not None and torch.cuda.is_available()


def _has_tpu() -> bool:
    def is_tpu(device: Path) -> bool:
        try:
            vendor, model = ((device / name).read_text().strip() for name in ("vendor", "device"))
        except OSError:
            return False
        return vendor == _GOOGLE and model in _TPUS

    return any(map(is_tpu, Path("/sys/bus/pci/devices").glob("*")))


def _has_ascend() -> bool:
    return Path("/dev/davinci_manager").exists() and find_spec("torch_npu") is not None


_GET_TRITON = "Install the Triton that goes with this PyTorch."
# In the order that "auto" tries them.
_BUILT_IN = {
    "cuda": _BuiltIn("gpu.cuda:CudaPlatform", _has_cuda, _GET_TRITON),
    "rocm": _BuiltIn("gpu.rocm:RocmPlatform", _has_rocm, _GET_TRITON),
    "tpu": _BuiltIn("tpu:TpuPlatform", _has_tpu, f"Run {install_command('tpu')}."),
    "ascend": _BuiltIn("ascend:AscendPlatform", _has_ascend, "Install CANN and torch_npu."),
    "cpu": _BuiltIn("cpu:CpuPlatform", lambda: True),
    "reference": _BuiltIn("reference:ReferencePlatform", lambda: True),
}
_NO_GPU = {
    "cuda": "no CUDA device. Install a CUDA build of PyTorch and check nvidia-smi",
    "rocm": "no AMD GPU. Install a ROCm build of PyTorch and check rocm-smi",
}


def select_platform(name: str, device_index: int | None = None) -> Platform:
    """Return the named platform, or for "auto" the fastest one present."""
    if name == "auto":
        name = detect_platform()
    platform = _make_cpu() if name == "cpu" else make_platform(name)
    if device_index is not None:
        platform.use_device(device_index)
    return platform


def preload_platform(name: str) -> None:
    """Import a built-in platform's code ahead of need. This takes no device memory."""
    if entry := _BUILT_IN.get(detect_platform() if name == "auto" else name):
        module, class_name = entry.path.split(":")
        getattr(import_module(f"paceline.platforms.{module}"), class_name).preload()


def platform_names() -> list[str]:
    return list(dict.fromkeys([*_BUILT_IN, *plugins.find_plugins(plugins.PLATFORMS)]))


def detect_platform() -> str:
    """A plugin that finds its hardware comes before the built-in platforms."""
    found = [name for name in platform_names() if name not in _BUILT_IN and is_detected(name)]
    if len(found) > 1:
        raise ConfigError(
            f"The plugins {' and '.join(map(repr, found))} each find their hardware. "
            "Name one with the platform option."
        )
    return found[0] if found else next(filter(is_detected, _BUILT_IN))


def is_detected(name: str) -> bool:
    if name in _BUILT_IN:
        return _BUILT_IN[name].is_detected()
    try:
        return _plugin_class(name).is_detected()
    except Exception as error:  # someone else's broken package must not stop every engine
        logger.warning("Platform %r is passed over: %s", name, error)
        return False


def make_platform(name: str) -> Platform:
    """Exactly that platform, or ConfigError."""
    if name not in _BUILT_IN:
        return _plugin_class(name)()
    entry = _BUILT_IN[name]
    if name in _NO_GPU and not entry.is_detected():
        raise ConfigError(
            f"platform {name!r} was asked for, but PyTorch {torch.__version__} sees "
            f"{_NO_GPU[name]}, or use platform 'cpu'."
        )
    module, class_name = entry.path.split(":")
    try:
        platform: Platform = getattr(import_module(f"paceline.platforms.{module}"), class_name)()
    except ImportError as error:
        raise ConfigError(
            f"platform {name!r} lacks a library: {error}. {entry.cure} Or use platform 'cpu'."
        ) from error
    return platform


def _plugin_class(name: str) -> type[Platform]:
    entry = plugins.find_plugins(plugins.PLATFORMS).get(name)
    if entry is None:
        raise ConfigError(f"There is no platform {name!r}. Use {', '.join(platform_names())}.")
    loaded = plugins.load_plugin(entry)
    if not (isinstance(loaded, type) and issubclass(loaded, Platform)):
        raise ConfigError(f"The plugin {name!r} ({entry.value}) must be a subclass of Platform.")
    return loaded


def _make_cpu() -> Platform:
    from paceline.platforms.cpu import KernelsUnavailable

    try:
        return make_platform("cpu")
    except KernelsUnavailable as reason:
        logger.warning("The slow PyTorch path is in use: %s", reason)
        return make_platform("reference")
