from typing import NamedTuple

import pytest

from tests.training.support import saved_with, scores_of, tensors_of, trained


class Checkpoint(NamedTuple):
    folder: object
    tensors: dict
    scores: list


@pytest.fixture(scope="session")
def old(tiny_llama):
    return Checkpoint(tiny_llama, tensors_of(tiny_llama), scores_of(tiny_llama))


@pytest.fixture(scope="session")
def new(old, tmp_path_factory):
    tensors = trained(old.tensors)
    folder = saved_with(old.folder, tmp_path_factory.mktemp("trained") / "model", tensors)
    return Checkpoint(folder, tensors, scores_of(folder))
