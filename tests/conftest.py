import gc
import os
from importlib import metadata

import pytest
import torch

from tests.support.models import SMOLLM, write_tiny_model

# JAX reads these on first import. Optimizing tiny programs takes longer than running them.
os.environ.setdefault("JAX_PLATFORMS", "cpu")
_XLA_FLAGS = "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"
if any(jaxlib.version.startswith("0.10.") for jaxlib in metadata.distributions(name="jaxlib")):
    _XLA_FLAGS += " --xla_cpu_use_fusion_emitters=false"  # 0.11 aborts on this flag
os.environ.setdefault("XLA_FLAGS", _XLA_FLAGS)
os.environ.setdefault("USE_HUB_KERNELS", "NO")  # the oracle is transformers' own code
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:  # each has one core, unless a test asks for more threads
    torch.set_num_threads(int(os.environ.setdefault("OMP_NUM_THREADS", "1")))

gc.set_threshold(50_000)  # a full collection walks all of torch, transformers and JAX


def pytest_collection_finish():
    gc.freeze()


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(scope="session")
def smollm():
    """The hub name of a real chat model."""
    return SMOLLM


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    """A folder with a two-layer random Llama of 512 positions and 1,003 ids, and no tokenizer."""
    return write_tiny_model(tmp_path_factory.mktemp("llama"), "llama")


@pytest.fixture(scope="session")
def tiny_qwen3(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("qwen3"), "qwen3")
