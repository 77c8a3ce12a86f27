"""Hardware lives here: nothing outside this package asks which device it runs on."""

import logging

import torch

from paceline.exceptions import ConfigError
from paceline.platforms.base import Platform

logger = logging.getLogger(__name__)


def select_platform(name: str) -> Platform:
    """Return the named platform, or for "auto" the fastest one present."""
    if name == "auto":
        name = "cuda" if _has_cuda() else "cpu"
    if name == "cuda":
        return _cuda_platform()
    if name == "cpu":
        return _cpu_platform()
    from paceline.platforms.reference import ReferencePlatform

    return ReferencePlatform()


def _has_cuda() -> bool:
    return torch.version.cuda is not None and torch.cuda.is_available()


def _cuda_platform() -> Platform:
    if not _has_cuda():
        raise ConfigError(
            f"platform 'cuda' was asked for, but PyTorch {torch.__version__} sees no CUDA device. "
            "Install a CUDA build of PyTorch and check nvidia-smi, or use platform 'cpu'."
        )
    from paceline.platforms.gpu.cuda import CudaPlatform

    return CudaPlatform()


def _cpu_platform() -> Platform:
    from paceline.platforms.cpu import CpuPlatform, KernelsUnavailable
    from paceline.platforms.reference import ReferencePlatform

    try:
        return CpuPlatform()
    except KernelsUnavailable as reason:
        logger.warning("The slow PyTorch path is in use: %s", reason)
        return ReferencePlatform()
