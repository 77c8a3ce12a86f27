"""The store on disk gives the right bytes or a miss, whatever happens to it."""

import errno
import os
import resource
import shutil
import signal
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

from paceline.exceptions import ConfigError
from paceline.lora.request import LoRARequest
from paceline.worker.offload import store as store_module
from paceline.worker.offload.store import FOLDER, Store, entry_bytes
from tests.offload.support import HIT, HOST, SCORED, ask, entries, prompt, start, transfers
from tests.server.launch import is_gone, serving, wait_for
from tests.support.adapters import write_adapter
from tests.support.tokenizers import write_tiny_tokenizer
from tests.training.support import load_singly, tensors_of, trained


@pytest.fixture(scope="module")
def filled(tiny_llama, tmp_path_factory):
    """A store that has prompt 0, and that prompt's answer."""
    folder = tmp_path_factory.mktemp("store")
    with start(tiny_llama, kv_store=folder) as llm:
        return folder, ask(llm, prompt(0))[1]


@pytest.fixture
def store(filled, tmp_path):
    return shutil.copytree(filled[0], tmp_path / "store")


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


def change_unseen(path):
    """With the same size and time, and away from the places that a fingerprint samples."""
    before = path.stat()
    flip(path, before.st_size * 15 // 16)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


DAMAGE = {
    "a bit of the payload": lambda path, _: flip(path, -100),
    "the version": lambda path, _: flip(path, 12),
    "cut": lambda path, _: os.truncate(path, path.stat().st_size - 1),
    "longer": lambda path, _: os.truncate(path, path.stat().st_size + 1),
    "empty": lambda path, _: path.write_bytes(b""),
    "another entry": lambda path, other: shutil.copyfile(other, path),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_a_miss_and_is_written_again(tiny_llama, filled, store, damage):
    with start(tiny_llama, kv_store=store) as llm:
        ask(llm, prompt(0))
        llm.reset_prefix_cache()
        *_, third, _, first = entries(store)  # a prefix outlives its tail
        DAMAGE[damage](third, first)
        assert ask(llm, prompt(0)) == (32, filled[1]) and transfers(llm)["failed_read"] == 1
        llm.reset_prefix_cache()
        assert ask(llm, prompt(0)) == (HIT, filled[1])


def test_weights_that_are_replaced_with_the_same_size_and_time_miss(tiny_llama, store, tmp_path):
    model = shutil.copytree(tiny_llama, tmp_path / "model", copy_function=shutil.copyfile)
    with start(model, kv_store=store) as llm:
        assert ask(llm, prompt(0))[0] == HIT  # a copy is the same model
    change_unseen(model / "model.safetensors")
    with start(model, kv_store=store) as llm:
        assert ask(llm, prompt(0))[0] == 0


@pytest.mark.parametrize(
    ("options", "hit"),
    [
        ({"hf_overrides": {"rms_norm_eps": 0.1}}, 0),
        ({"quantization": "int8"}, 0),
        ({"dtype": "bfloat16"}, 0),
        ({"platform": "reference"}, 0),
        ({"block_size": 32}, 0),
        ({"load_format": "dummy"}, 0),
        ({"num_gpu_blocks_override": 20, "max_num_seqs": 5, "seed": 3, "enforce_eager": True}, HIT),
    ],
)
def test_only_options_that_change_the_bits_miss(tiny_llama, store, options, hit):
    with start(tiny_llama, kv_store=store, **options) as llm:
        assert ask(llm, prompt(0))[0] == hit


def test_salts_and_adapters_keep_to_themselves(tiny_llama, store, tmp_path):
    adapter, _ = write_adapter(tmp_path, tiny_llama, 0)
    salted = [{"prompt_token_ids": prompt(0), "cache_salt": "salt"}]

    def hits():
        with start(tiny_llama, kv_store=store, enable_lora=True) as llm:
            adapted, _ = ask(llm, prompt(0), lora_request=LoRARequest("a", 1, str(adapter)))
            return adapted, llm.generate(salted, SCORED, use_tqdm=False)[0].num_cached_tokens

    assert [hits(), hits()] == [(0, 0), (HIT, HIT)]
    flip(adapter / "adapter_model.safetensors", -4)
    assert hits() == (0, HIT)


def test_sleep_keeps_the_store_and_a_change_of_the_workers_leaves_it(tiny_llama, filled, store):
    with start(tiny_llama, kv_store=store) as llm:
        llm.sleep()
        llm.wake_up()
        llm.collective_rpc(lambda worker: None, read_only=True)
        assert ask(llm, prompt(0)) == (HIT, filled[1])
        engine = llm.llm_engine
        engine.add_request("kept", {"prompt_token_ids": prompt(1)}, SCORED)  # under its old keys
        llm.collective_rpc(lambda worker: None)
        while engine.has_unfinished_requests():
            engine.step()
    assert len(entries(store)) == len(entries(filled[0]))


def test_an_update_leaves_no_tier_with_the_old_weights_blocks(tiny_llama, filled, store):
    with start(tiny_llama, kv_store=store, **HOST) as llm:
        for seed in range(3):
            ask(llm, prompt(seed))
        llm.reset_prefix_cache()
        assert ask(llm, prompt(0)) == (HIT, filled[1])
        before = set(entries(store))
        load_singly(llm, trained(tensors_of(tiny_llama)))
        missed, answer = ask(llm, prompt(0))
        assert missed == 0 and answer != filled[1]
        for seed in (3, 4):
            ask(llm, prompt(seed))
        assert ask(llm, prompt(0)) == (HIT, answer)
    assert set(entries(store)) == before


def test_weights_that_are_overwritten_unseen_during_sleep_miss(tiny_llama, filled, store, tmp_path):
    model = shutil.copytree(tiny_llama, tmp_path / "model")
    with start(model, kv_store=store, enable_sleep_mode=True) as llm:
        llm.sleep(level=2)
        llm.wake_up()
        assert ask(llm, prompt(0)) == (HIT, filled[1])
        llm.sleep(level=2)
        change_unseen(model / "model.safetensors")
        llm.wake_up()
        assert ask(llm, prompt(0))[0] == 0


def test_a_full_disk_only_stops_the_saving(tiny_llama, filled, store, monkeypatch, caplog):
    def no_space(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with start(tiny_llama, kv_store=store) as llm:
        before = sorted((store / FOLDER).iterdir())
        with monkeypatch.context() as full:
            full.setattr(os, "rename", no_space)
            _, answer = ask(llm, prompt(1))
            llm.reset_prefix_cache()
            assert ask(llm, prompt(0)) == (HIT, filled[1]) and transfers(llm)["failed_write"] >= 4
        assert sorted((store / FOLDER).iterdir()) == before
        assert caplog.text.count("No space left on device") == 1
        assert ask(llm, prompt(1)) == (0, answer)
        llm.reset_prefix_cache()
        assert ask(llm, prompt(1)) == (HIT, answer)


def test_a_write_that_the_system_refuses_leaves_nothing(tmp_path):
    store, limits = Store(str(tmp_path), 2**30, b""), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**24, limits[1]))
    try:
        assert not store.write(b"key", [memoryview(bytes(2**24))])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [path.name for path in (tmp_path / FOLDER).iterdir()] == ["ledger"]


_HANG_IN_THE_THIRD_WRITE = """
import itertools, os, time
from paceline.worker.offload import store

writes, header = itertools.count(), store._header

def hang(name, parts):
    if next(writes) >= 2:
        open(os.environ["HUNG"], "w").close()
        time.sleep(600)
    return header(name, parts)

store._header = hang

class Extension:
    pass
"""


def test_a_server_that_is_killed_in_a_write_leaves_a_store_that_serves(tiny_llama, tmp_path):
    model, store = (
        write_tiny_tokenizer(shutil.copytree(tiny_llama, tmp_path / "m")),
        tmp_path / "kv",
    )
    (tmp_path / "hanging.py").write_text(_HANG_IN_THE_THIRD_WRITE)
    flags = model, "--kv-store", store, "--kv-store-size=0.5", "--platform=cpu", "--cpu-threads=1"
    flags += ("--worker-extension-cls=hanging.Extension",)
    path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    env = {"PYTHONPATH": path, "HUNG": str(tmp_path / "hung")}
    request = {"max_tokens": 4, "logprobs": 3}
    with serving(tmp_path, *flags, env=env) as server:
        answer = server.complete(prompt(0), **request)
        wait_for((tmp_path / "hung").exists)
        for process in server.children:
            process.send_signal(signal.SIGKILL)
        server.process.kill()
        wait_for(lambda: all(map(is_gone, server.children)))
    assert len(entries(store)) == 2 and len([*store.glob("*/*.kv.*")]) == 1
    (tmp_path / "hanging.py").write_text("class Extension: ...")
    with serving(tmp_path, *flags, env=env) as server:
        assert server.complete(prompt(0), **request) == answer
        assert server.metric("external_prefix_cache_hits_total") == 32
        wait_for(lambda: server.metric("kv_offload_transfers_total", kind="write") == 2)
    assert len(entries(store)) == 4


def test_sharers_keep_to_one_limit_and_leave_other_files_alone(tmp_path, monkeypatch):
    payload, header, sizes = [memoryview(bytes(5000))], store_module._header, []
    limit, folder = 20 * entry_bytes(5000), tmp_path / FOLDER
    stores = [Store(str(tmp_path), limit, bytes([number])) for number in range(4)]
    assert stores[0].write(b"first", payload)
    others = [tmp_path / f"{'0' * 64}.kv", folder / "notes.kv", folder / f"{'0' * 64}.kv.old"]
    left_by_a_crash = folder / f"{'0' * 64}.kv.{'0' * 16}"
    for path in [*others, left_by_a_crash]:
        path.write_bytes(b"data")
        os.utime(path, (0, 0))
    (folder / "ledger").write_bytes(bytes(16))

    def measure(name, parts):
        with store_module._open_folder(str(tmp_path)) as held, store_module._locked_ledger(held):
            sizes.append(sum(-(-one.stat().st_size // 4096) for one in folder.glob("?" * 64 + "*")))
        return header(name, parts)

    def fill(store):
        for number in range(60):
            store.write(bytes([number]), payload)

    monkeypatch.setattr(store_module, "_header", measure)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(fill, stores))
    assert 0.9 * limit < 4096 * (max(sizes) - 1) <= limit  # one of the others is in the sum
    assert all(path.read_bytes() == b"data" for path in others) and not left_by_a_crash.exists()


def test_the_least_recently_used_entries_go_first(tmp_path):
    store, keys = Store(str(tmp_path), 10 * entry_bytes(1), b""), [bytes([n]) for n in range(11)]
    for key in keys:
        store.touch(keys[:1], [False])
        store.write(key, [memoryview(key)])
    assert store.touch(keys, [False] * 11) == [True, False, False, *[True] * 8]


def test_only_its_owner_can_read_it_even_after_it_is_deleted(tiny_llama, tmp_path):
    store, umask = tmp_path / "store", os.umask(0)
    try:
        with start(tiny_llama, kv_store=store) as llm:
            shutil.rmtree(store)
            ask(llm, prompt(0))
    finally:
        os.umask(umask)
    assert len(entries(store)) == 4
    for path in [store, *store.rglob("*")]:
        assert stat.S_IMODE(path.stat().st_mode) == (0o700 if path.is_dir() else 0o600)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda store, _: store.chmod(0o770), "it can be written by other users"),
        (lambda store, _: (store / FOLDER).chmod(0o755), "can be read by other users"),
        (lambda _, patch: patch.setattr(os, "geteuid", lambda: 4242), "belongs to another user"),
        (lambda store, _: (shutil.rmtree(store), store.touch()), "File exists"),
    ],
)
def test_an_unsafe_folder_is_refused(tiny_llama, store, monkeypatch, spoil, message):
    spoil(store, monkeypatch)
    with pytest.raises(ConfigError, match=f"kv_store {store} cannot be used: .*{message}"):
        start(tiny_llama, kv_store=store)


def test_a_limit_below_one_entry_is_refused(tiny_llama, store):
    with pytest.raises(ConfigError, match="one entry of this model takes"):
        start(tiny_llama, kv_store=store, kv_store_size=1e-6)
