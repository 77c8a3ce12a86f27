import asyncio
import gc
import weakref
from types import SimpleNamespace

import pytest

from paceline import SamplingParams
from paceline.exceptions import EngineAsleepError, ModelChangedError
from tests.operations.support import descendants, hear, random_prompt, start


def test_an_unloaded_model_has_no_process_and_a_changed_one_is_not_unloaded(model):
    request = random_prompt(0, 20), SamplingParams(temperature=0, max_tokens=8, logprobs=1)

    async def run(engine):
        first, blocks = await hear(engine, *request), engine.replicas[0].info.num_blocks
        await engine.unload()
        assert descendants() <= others
        assert await engine.tokenize("a")
        with pytest.raises(EngineAsleepError):
            await hear(engine, *request)
        await engine.reload()
        assert await hear(engine, *request) == first
        assert engine.replicas[0].info.num_blocks == blocks
        await engine.collective_rpc("check_health")  # not marked read_only
        with pytest.raises(ModelChangedError, match="not unloaded"):
            await engine.unload()
        assert await hear(engine, *request) == first

    others = descendants()
    with start(model) as engine:
        asyncio.run(run(engine))
        engine.add_observer(SimpleNamespace(engine=engine))  # as a server's metrics refer to it
    forgotten = weakref.ref(engine)
    del engine
    gc.collect()
    assert forgotten() is None
