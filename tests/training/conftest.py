from functools import cached_property

import pytest

from tests.training.support import saved_with, scores_of, tensors_of, trained


class Checkpoint:
    def __init__(self, folder):
        self.folder, self.tensors = folder, tensors_of(folder)

    @cached_property
    def scores(self):
        """On the CPU, whose kernels a test of a GPU should not have to build."""
        return scores_of(self.folder)


@pytest.fixture(scope="session")
def old(tiny_llama):
    return Checkpoint(tiny_llama)


@pytest.fixture(scope="session")
def new(old, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained") / "model"
    return Checkpoint(saved_with(old.folder, folder, trained(old.tensors)))
