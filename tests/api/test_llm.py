import json
import logging
import shutil
import signal
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
from tokenizers import Tokenizer
from tokenizers.processors import TemplateProcessing

from paceline import LLM, SamplingParams
from paceline.config.files import ModelFiles
from paceline.exceptions import ConfigError, EngineDeadError, ValidationError
from paceline.requests.stats_log import StatsLog
from tests.api.processors import SMALL, Scripted, forcing

HI = [{"role": "user", "content": "Hi"}]
ONE = forcing([9])


def rendered(llm, messages, **options):
    return llm.chat(messages, ONE, use_tqdm=False, **options)[0].prompt


def test_a_real_model_chats(smollm, capsys):
    questions = ["What is the capital of France?", "What is the capital of Japan?"]
    with LLM(smollm, max_model_len=256, max_num_seqs=2, kv_cache_memory_bytes="64M") as llm:
        outputs = llm.chat(
            [[{"role": "user", "content": question}] for question in questions],
            SamplingParams(temperature=0, max_tokens=30, stop="."),
        )
    assert [output.outputs[0].text for output in outputs] == [
        "The capital of France is Paris",
        "The capital of Japan is Tokyo",
    ]
    assert "2/2" in capsys.readouterr().err
    with pytest.raises(EngineDeadError, match="shut down"):
        llm.generate("Hello")
    llm.shutdown()


def test_openai_message_shapes(llm):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"x": 1}'}}
    messages = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "42"},
    ]
    turns = ["system\nBe brief.", "user\na\nb", "assistant\n", "tool\n42"]
    expected = "".join(f"<|im_start|>{turn}<|im_end|>\n" for turn in turns)
    assert rendered(llm, messages, add_generation_prompt=False) == expected
    template = "{{ messages[2].tool_calls[0].function.arguments.x }}{{ tools[0].name }}{{ mood }}"
    options = {"tools": [{"name": "f"}], "chat_template_kwargs": {"mood": "!"}}
    assert rendered(llm, messages, chat_template=template, **options) == "1f!"
    assert call["function"]["arguments"] == '{"x": 1}'


@pytest.mark.parametrize(
    ("messages", "options", "words"),
    [
        ([], {}, "at least one message"),
        ("Hi", {}, "at least one message"),
        (["Hi"], {}, r"messages\[0\] must be an object"),
        ([{"content": "Hi"}], {}, r"messages\[0\].role"),
        ([{"role": "user"}], {}, r"messages\[0\].content"),
        ([{"role": "user", "content": 5}], {}, r"messages\[0\].content"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], {}, "'image_url'.*only text"),
        ([{"role": "user", "content": [{"type": "text"}]}], {}, "Each part"),
        ([{"role": "user", "content": "\ud800"}], {}, "lone surrogate"),
        ([{"role": "user", "content": "a " * 300}], {}, "maximum context length is 256.*has 331"),
        ([{"role": "assistant", "tool_calls": [{"function": {}}]}], {}, "has a name"),
        (HI, {"continue_final_message": True}, "cannot both be true"),
        (HI, {"tools": ["f"]}, "tools must be a list of objects"),
        (HI, {"chat_template_kwargs": {"messages": []}}, "cannot set messages"),
        (HI, {"chat_template": "{% if %}"}, "not valid Jinja at line 1"),
        (HI, {"chat_template": "{{ raise_exception('No system') }}"}, "failed.*No system"),
        (HI, {"chat_template": "{{ '' }}"}, "empty"),
    ],
)
def test_a_bad_chat_is_refused(llm, messages, options, words):
    with pytest.raises(ValidationError, match=words):
        llm.chat(messages, **options)


def test_usable_after_ctrl_c(llm, request):
    # A background job starts with SIGINT ignored.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    params = SamplingParams(temperature=0, max_tokens=8)
    expected = llm.generate("Hello", params)[0].outputs
    with pytest.raises(KeyboardInterrupt):
        llm.generate(["Hello"] * 20, SamplingParams(extra_args={"interrupt_at": 3}))
    assert not llm.llm_engine.has_unfinished_requests()
    assert llm.generate("Hello", params)[0].outputs == expected


def test_threads_get_their_own_outputs(llm):
    def ask(token):
        return [o.outputs[0].token_ids for o in llm.generate(["a", "b"], forcing([token] * 5))]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(ask, range(10, 18))) == [[[i] * 5] * 2 for i in range(10, 18)]


def test_unseeded_requests_differ_but_follow_the_engines_seed(tiny_llama):
    def draws(seed):
        with LLM(tiny_llama, skip_tokenizer_init=True, seed=seed, max_num_seqs=4) as llm:
            return [o.outputs[0].token_ids for o in llm.generate([[5], [5]], SamplingParams())]

    first = draws(1)
    assert first[0] != first[1]
    assert draws(1) == first != draws(0) == draws(None)


def test_without_a_tokenizer(tiny_llama, caplog):
    llm = LLM(tiny_llama, skip_tokenizer_init=True, max_num_seqs=1, scheduling_policy="priority")
    [output] = llm.generate([5], SamplingParams(logit_bias={2: 100}, logprobs=0))
    [sample] = output.outputs
    assert (output.prompt, sample.text, sample.token_ids) == (None, "", [2])
    assert (sample.finish_reason, sample.logprobs[0][2].decoded_token) == ("stop", None)
    for refused in (
        lambda: llm.generate("text"),
        lambda: llm.chat(HI),
        lambda: llm.generate([5], SamplingParams(stop="a")),
        lambda: llm.generate([5], SamplingParams(bad_words=["a"])),
        llm.get_tokenizer,
    ):
        with pytest.raises(ValidationError, match="skip_tokenizer_init"):
            refused()

    llm.llm_engine.add_observer(StatsLog(llm.llm_engine.info.num_blocks, interval_s=0))
    with caplog.at_level(logging.INFO):
        late, early = llm.generate([[5], [5]], priority=[1, -1])
    assert early.metrics.last_token_ts < late.metrics.first_token_ts
    assert "output tok/s; 1 running, 1 waiting" in caplog.text


def test_del_releases_the_engine_without_a_collection(tiny_llama):
    llm = LLM(tiny_llama, skip_tokenizer_init=True, max_num_seqs=4)
    outputs = llm.generate([5])
    engine = weakref.ref(llm.llm_engine._local.core)
    del llm
    assert engine() is None
    assert outputs[0].finished


def test_del_releases_the_engine_whose_start_imported_torch(tiny_llama):
    program = f"""if True:
        import gc, weakref
        from paceline import LLM
        gc.disable()
        llm = LLM({str(tiny_llama)!r}, skip_tokenizer_init=True, max_num_seqs=4)
        engine = weakref.ref(llm.llm_engine)
        del llm
        assert engine() is None
    """
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.fixture
def folder(smollm, tmp_path):
    files = ModelFiles(smollm)
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        shutil.copy(files.require(name), tmp_path)
    return tmp_path


def test_generation_config_gives_defaults_and_stop_ids(folder):
    config = {"eos_token_id": [2, 77], "temperature": 0.5, "top_k": None, "max_new_tokens": 3}
    (folder / "generation_config.json").write_text("\ufeff" + json.dumps(config))
    options = {"override_generation_config": {"top_p": 0.9}, "logits_processors": [Scripted]}
    with LLM(folder, **SMALL, **options) as llm:
        expected = SamplingParams(temperature=0.5, top_p=0.9, max_tokens=3)
        assert llm.get_default_sampling_params() == expected
        assert len(llm.generate("a")[0].outputs[0].token_ids) == 3
        stopped, ignored = llm.generate(
            ["a", "a"], [forcing([9, 77, 9]), forcing([9, 77, 9], ignore_eos=True)]
        )
        assert (stopped.outputs[0].token_ids, stopped.outputs[0].stop_reason) == ([9, 77], 77)
        assert ignored.outputs[0].token_ids == [9, 77, 9]
    with LLM(folder, **SMALL, generation_config="vllm", logits_processors=[Scripted]) as llm:
        assert llm.get_default_sampling_params() == SamplingParams()
        assert llm.generate("a", forcing([77, 9]))[0].outputs[0].token_ids == [77]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"override_generation_config": {"temprature": 1}}, "Did you mean 'temperature'"),
        ({"override_generation_config": {"top_p": 5}}, "generation config, top_p must"),
        ({"generation_config": "missing"}, "'auto', 'vllm' or a folder"),
        ({"chat_template": "missing.jinja"}, "neither a file nor Jinja"),
        ({"chat_template": "{% for %}"}, "not valid Jinja"),
    ],
)
def test_a_bad_default_fails_at_start_up(folder, options, words):
    with pytest.raises(ConfigError, match=words):
        LLM(folder, **options)


def test_bos_is_never_doubled(folder):
    backend = Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.post_processor = TemplateProcessing(
        single="<|im_start|> $A", special_tokens=[("<|im_start|>", 1)]
    )
    backend.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text("{{ bos_token }}{{ messages[0].content }}")
    with LLM(folder, **SMALL) as llm:
        text = llm.get_tokenizer().apply_chat_template(HI, tokenize=False)
        outputs = llm.chat(HI) + llm.generate(["Hi", text])
    assert [output.prompt_token_ids for output in outputs] == [[1, 26843]] * 3
