"""A slow, crashed or missing grammar library touches only the requests that use it."""

import asyncio
import json
import signal
import sys

import psutil
import pytest

from paceline import LLM, AsyncLLM, EngineArgs, SamplingParams
from paceline.exceptions import EngineDeadError, ValidationError
from paceline.grammar import service
from paceline.text.reply.reasoning import ReasoningMarkers
from tests.api.processors import SMALL
from tests.api.test_imports import python
from tests.grammar.support import complete, grammar_processes, shaped
from tests.operations.support import until
from tests.server.launch import is_gone, wait_for
from tests.support.models import write_tiny_model
from tests.support.tokenizers import write_tiny_tokenizer

FREE = SamplingParams(max_tokens=40, ignore_eos=True, seed=0)
NEVER_COMPILES = {"regex": ".{20000}"}  # outlines walks the vocabulary from each state


def hosts_among(processes):
    return {process for process in processes if process.parent() in processes}


def assert_ended(processes):
    wait_for(lambda: all(map(is_gone, processes)), 10)


def assert_all_end_but(count, processes):
    """A killed process may be slow to go. The rest are watched a little longer."""
    wait_for(lambda: sum(not is_gone(process) for process in processes) <= count, 10)
    _, alive = psutil.wait_procs(processes, 0.5)
    assert sum(not is_gone(process) for process in alive) == count


async def final(stream):
    return [output async for output in stream][-1].outputs[0]


def test_a_slow_compile_holds_up_nobody_and_is_ended(smollm):
    async def scenario(llm):
        await final(await llm.add_request("first", "a", shaped({"choice": ["a"]})))
        before = grammar_processes()
        slow = asyncio.create_task(llm.add_request("slow", "a", shaped(NEVER_COMPILES)))
        free = await final(await llm.add_request("free", "a", FREE))
        await until(lambda: grammar_processes() - before)
        burning = grammar_processes() - before
        other = await final(await llm.add_request("other", "a", shaped({"choice": ["b"]})))
        assert (len(free.token_ids), other.text, len(burning)) == (40, "b", 1)
        assert not slow.done()
        with pytest.raises(ValidationError, match=r"took over 2 s.*compile_timeout"):
            await slow
        assert_ended(burning)

        slow = asyncio.create_task(llm.add_request("slow", "a", shaped(NEVER_COMPILES)))
        await final(await llm.add_request("free", "a", FREE))
        ours = grammar_processes() - others
        llm.shutdown()
        with pytest.raises(EngineDeadError):
            await slow
        assert_ended(ours)

    others, config = grammar_processes(), {"backend": "outlines", "compile_timeout": 2}
    with AsyncLLM(EngineArgs(smollm, **SMALL, structured_outputs_config=config)) as llm:
        asyncio.run(scenario(llm))


def test_async_requests_bring_their_own_markers_and_fail_alone(smollm):
    async def scenario(llm):
        params = shaped({"choice": ["a"]}, thinking_token_budget=0)
        good = llm.add_request("good", "<<", params, reasoning=ReasoningMarkers("<<", ">>"))
        bad = llm.add_request("bad", "a", shaped({"regex": "(ab"}))
        dropped = asyncio.create_task(llm.add_request("dropped", "a", shaped({"regex": "b"})))
        await asyncio.sleep(0)
        dropped.cancel()
        stream, error = await asyncio.gather(good, bad, return_exceptions=True)
        assert isinstance(error, ValidationError)
        assert (await final(stream)).text == ">>a"
        assert llm.num_open_requests == 0

    with AsyncLLM(EngineArgs(smollm, **SMALL)) as llm:
        asyncio.run(scenario(llm))


def finish(engine, request_id):
    """Steps until that request is done. Returns the last output of each that moved."""
    latest = {}
    while request_id not in latest or not latest[request_id].finished:
        latest |= {output.request_id: output for output in engine.step()}
    return {name: output.outputs[0] for name, output in latest.items()}


@pytest.mark.parametrize("fault", ["frozen", "killed"])
def test_a_host_in_trouble_holds_up_only_its_own_requests(small_llm, fault):
    engine, params = small_llm.llm_engine, shaped({"regex": f"{fault}[0-9]{{30}}"})
    complete(small_llm, shaped({"regex": "a"}))
    before = grammar_processes()
    expected = complete(small_llm, params)
    [host] = grammar_processes() - before
    engine.add_request("held", "Hello", params)
    while not engine.step():
        pass
    host.send_signal(signal.SIGSTOP)
    try:
        engine.add_request("other", "a", shaped({"regex": "[0-9]{40}"}))
        engine.add_request("free", "a", FREE)
        outputs = finish(engine, "other")
        assert len(outputs["other"].text) == 40
        assert "held" not in outputs or outputs["held"].finish_reason is None
    finally:
        host.send_signal(signal.SIGCONT if fault == "frozen" else signal.SIGKILL)
    held = finish(engine, "held")["held"]
    if fault == "frozen":
        assert held.token_ids == expected.token_ids
    else:
        assert held.finish_reason == "error" and "grammar" in held.stop_reason
        assert complete(small_llm, params).token_ids == expected.token_ids
    engine.abort_request("free")


def test_a_host_that_stays_frozen_is_replaced_and_its_replies_go_on(small_llm):
    engine, params = small_llm.llm_engine, shaped({"regex": "[a-f]{9}-[0-9]{30}"}, n=2)
    complete(small_llm, shaped({"regex": "a"}))
    before = grammar_processes()
    expected = complete(small_llm, params)
    [host] = grammar_processes() - before
    engine.add_request("held", "Hello", params)
    for _ in range(5):
        engine.step()
    host.suspend()
    assert finish(engine, "held")["held"].token_ids == expected.token_ids
    assert_ended([host])


def test_a_frozen_launcher_is_replaced(small_llm):
    before = grammar_processes()
    complete(small_llm, shaped({"choice": ["before"]}))
    launcher = next(iter(hosts_among(grammar_processes()) - before)).parent()
    launcher.suspend()
    assert complete(small_llm, shaped({"choice": ["after"]})).text == "after"
    assert complete(small_llm, shaped({"choice": ["before"]})).text == "before"
    assert_ended([launcher])


def test_a_grammar_whose_every_host_freezes_fails_with_the_cause(smollm, tmp_path, monkeypatch):
    stuck = "import time\nTokenizerWrapper = LLTokenizer = LLParserLimits = lambda *a, **k: 0\n"
    stuck += "LLMatcher = lambda *a, **k: time.sleep(600)"
    (tmp_path / "llguidance.py").write_text(stuck)
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    monkeypatch.setattr(service, "_LOOK_INTERVAL_S", 0.1)
    with LLM(smollm, **SMALL) as llm, pytest.raises(ValidationError, match="stopped answering"):
        complete(llm, shaped({"choice": ["a"]}))


def test_slow_compiles_make_room_for_a_quick_one_and_end_when_abandoned(smollm):
    async def scenario(llm):
        await final(await llm.add_request("first", "a", shaped({"choice": ["a"]})))
        before = grammar_processes()
        regexes = [f".{{{20000 + extra}}}" for extra in range(service.MAX_COMPILING + 2)]
        slow = [
            asyncio.create_task(llm.add_request(regex, "a", shaped({"regex": regex})))
            for regex in regexes
        ]
        await asyncio.sleep(0)
        quick = await final(await llm.add_request("quick", "a", shaped({"choice": ["b"]})))
        assert quick.text == "b" and not any(task.done() for task in slow)
        for task in slow:
            task.cancel()
        await asyncio.wait(slow)
        await final(await llm.add_request("free", "a", FREE))
        assert_all_end_but(1, grammar_processes() - before)  # the quick one's host

    config = {"backend": "outlines", "compile_timeout": 600}
    with AsyncLLM(EngineArgs(smollm, **SMALL, structured_outputs_config=config)) as llm:
        asyncio.run(scenario(llm))


def test_the_cache_is_bounded_and_hosts_share_the_load(smollm, monkeypatch):
    monkeypatch.setattr(service, "MAX_IDLE_HOSTS", 3)
    monkeypatch.setattr(service, "MAX_STREAMS_PER_HOST", 4)
    others, words = grammar_processes(), [f"word{number}" for number in range(24)]
    with LLM(smollm, **SMALL) as llm:
        complete(llm, FREE)
        assert grammar_processes() == others
        params = [shaped({"choice": [word]}) for word in words]
        results = llm.generate(words, params, use_tqdm=False)
        assert [result.outputs[0].text for result in results] == words
        [result] = llm.generate("a", shaped({"regex": "x{9}"}, n=12), use_tqdm=False)
        assert {output.text for output in result.outputs} == {"x" * 9}
        complete(llm, FREE)
        ours = grammar_processes() - others
        assert_all_end_but(3, hosts_among(ours))
        complete(llm, shaped({"regex": "x{9}"}))
        assert grammar_processes() - others <= ours  # it came from the cache
    assert_ended(ours)


def test_a_broken_library_fails_its_requests_with_the_cure(smollm, tmp_path, monkeypatch):
    (tmp_path / "llguidance.py").write_text("raise OSError('undefined symbol')")
    (tmp_path / "xgrammar.py").write_text("raise ModuleNotFoundError(name='xgrammar')")
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    with LLM(smollm, **SMALL) as llm:
        with pytest.raises(ValidationError, match=r"undefined symbol.*pip install .*llguidance"):
            complete(llm, shaped({"grammar": 'root ::= "a"'}))
        assert complete(llm, shaped({"regex": "ab"})).text == "ab"  # auto has moved on to outlines
        with pytest.raises(ValidationError, match="llguidance"):
            complete(llm, shaped({"regex": "ab", "disable_fallback": True}))
    with LLM(smollm, **SMALL, structured_outputs_config={"backend": "xgrammar"}) as llm:
        with pytest.raises(ValidationError, match=r"not installed.*pip install '\.\[xgrammar"):
            complete(llm, shaped({"regex": "ab"}))
        assert len(complete(llm, FREE).token_ids) == 40


def test_a_tokenizer_that_changed_since_the_start_is_not_used_for_masks(tmp_path):
    folder = write_tiny_tokenizer(write_tiny_model(tmp_path, "llama"))
    with LLM(str(folder), num_gpu_blocks_override=64) as llm:
        tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
        ids = tokenizer["model"]["vocab"]
        ids["a"], ids["b"] = ids["b"], ids["a"]
        (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
        with pytest.raises(ValidationError, match=r"tokenizer\.json has changed"):
            complete(llm, shaped({"choice": ["a"], "disable_fallback": True}))


def test_the_front_end_imports_no_library_and_no_torch(smollm):
    code = f"""
import asyncio, sys
from paceline import AsyncLLM, EngineArgs, SamplingParams

async def main(llm):
    params = SamplingParams(structured_outputs={{"choice": ["yes"]}})
    print([output async for output in llm.generate("a", params, "0")][-1].outputs[0].text)

with AsyncLLM(EngineArgs(sys.argv[1], **{SMALL!r})) as llm:
    asyncio.run(main(llm))
import paceline.grammar.host_main, paceline.grammar.service
names = "torch llguidance xgrammar outlines_core lmformatenforcer".split()
print([name for name in names if name in sys.modules])
"""
    assert python(code, smollm).stdout == "yes\n[]\n"
