"""vLLM's KV connectors, over host memory and the store."""

import time

import pytest

from paceline import EngineArgs
from paceline.config import KVTransferConfig
from paceline.exceptions import ConfigError
from paceline.worker.offload.store import Store
from tests.offload.support import HIT, ask, entries, prompt, start, transfers


def storage(folder, role="kv_both", **keys):
    extra = {"shared_storage_path": str(folder)}
    given = {"kv_connector": "ExampleConnector", "kv_connector_extra_config": extra} | keys
    return KVTransferConfig(kv_role=role, **given)


def test_a_consumer_hits_as_soon_as_a_producer_has_answered(tiny_llama, tmp_path, monkeypatch):
    write = Store.write
    monkeypatch.setattr(Store, "write", lambda *call: time.sleep(0.02) or write(*call))
    with (
        start(tiny_llama, kv_transfer_config=storage(tmp_path, "kv_producer")) as producer,
        start(tiny_llama, kv_transfer_config=storage(tmp_path, "kv_consumer")) as consumer,
    ):
        cached, answer = ask(producer, prompt(0))
        assert cached == 0 and transfers(producer)["write"] == HIT // 16
        assert ask(consumer, prompt(0)) == (HIT, answer)
        assert ask(consumer, prompt(1))[0] == 0
    assert len(entries(tmp_path)) == HIT // 16  # the consumer has written nothing


def test_the_connector_shares_its_entries_with_kv_store(tiny_llama, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with start(tiny_llama, kv_transfer_config=storage("relative")) as llm:
        _, answer = ask(llm, prompt(0))
    with start(tiny_llama, kv_store=tmp_path / "relative") as llm:
        assert ask(llm, prompt(0)) == (HIT, answer)


def test_the_offloading_connector_restores_from_host_memory(tiny_llama):
    config = {"kv_connector": "OffloadingConnector", "kv_role": "kv_both"}
    config["kv_connector_extra_config"] = {"cpu_bytes_to_use": 2**26}
    with start(tiny_llama, kv_transfer_config=config) as llm:
        answers = [ask(llm, prompt(seed))[1] for seed in range(3)]
        assert ask(llm, prompt(0)) == (HIT, answers[0]) and transfers(llm)["load"]
        args = llm.llm_engine.args
    assert args.kv_offloading_size == 1 / 16 and EngineArgs(**vars(args)) == args


@pytest.mark.parametrize(
    ("keys", "options", "named"),
    [
        ({"kv_connector": "NixlConnector"}, {}, "NixlConnector"),
        ({"kv_connector_module_path": "mine"}, {}, "kv_connector_module_path"),
        ({"kv_load_failure_policy": "fail"}, {}, "kv_load_failure_policy"),
        ({"kv_connector_extra_config": {"async_load": True}}, {}, "async_load"),
        ({"kv_connector_extra_config": {}}, {}, "shared_storage_path"),
        ({"role": None}, {}, "kv_role"),
        ({}, {"kv_store": "other"}, "kv_store differs"),
        ({}, {"enable_prefix_caching": False}, "kv_transfer_config extend"),
    ],
)
def test_what_a_connector_cannot_do_is_refused_by_name(keys, options, named):
    with pytest.raises(ConfigError, match=named):
        EngineArgs("model", kv_transfer_config=storage("folder", **keys), **options)
