from functools import cache

import pytest

from paceline import LLM, EngineArgs
from paceline.grammar.backends import BACKENDS
from paceline.grammar.host_main import load_vocabulary
from tests.api.processors import SMALL


@pytest.fixture(scope="session")
def vocabulary(smollm):
    return load_vocabulary(EngineArgs(smollm))


@pytest.fixture(scope="session")
def load_backend(vocabulary):
    """Backends in this process, for tests that drive matchers themselves."""
    return cache(lambda name: BACKENDS[name](vocabulary))


@pytest.fixture(scope="module")
def small_llm(smollm):
    """Random weights, so only a mask can make its output fit anything."""
    with LLM(smollm, **SMALL, max_model_len=512) as llm:
        yield llm
