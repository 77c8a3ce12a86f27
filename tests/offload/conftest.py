import functools

import pytest

from tests.models.test_families import write
from tests.worker.test_windows import write_gemma


@pytest.fixture(scope="session")
def models(tmp_path_factory, tiny_llama):
    """A folder for "dense", "windowed" or a family's case."""

    @functools.cache
    def model(kind):
        if kind == "dense":
            return tiny_llama
        folder = tmp_path_factory.mktemp("offload")
        return write_gemma(folder) if kind == "windowed" else write(folder, kind)

    return model
