import os

import pytest
import torch

from tests.support.models import SMOLLM, write_tiny_model

os.environ.setdefault("JAX_PLATFORMS", "cpu")  # JAX reads it on first import
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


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
