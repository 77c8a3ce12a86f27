import pytest

from paceline import LLM
from tests.api.processors import SMALL, Scripted


@pytest.fixture(scope="session")
def scripted_llm(smollm):
    with LLM(smollm, **SMALL, max_model_len=256, logits_processors=[Scripted]) as llm:
        yield llm


@pytest.fixture
def llm(scripted_llm):
    """Each test must leave the engine empty."""
    yield scripted_llm
    engine = scripted_llm.llm_engine
    assert not engine.has_unfinished_requests()
    stats = engine.stats
    assert (stats.num_running, stats.num_waiting, stats.num_used_blocks) == (0, 0, 0)
