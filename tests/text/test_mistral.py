"""tokenizer_mode="mistral", on the tokenizer files that mistral-common ships."""

import json
import random
import shutil
import sys
from importlib.resources import files

import jsonschema
import pytest
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.tokens.tokenizers.tekken import Tekkenizer

from paceline import LLM, SamplingParams
from paceline.exceptions import ConfigError, ModelLoadError, ValidationError
from paceline.text.detokenizer import Detokenizer
from paceline.text.reply import ReplyFormat, ReplyPlan
from paceline.tokenizers import get_tokenizer
from tests.support.models import write_tiny_model
from tests.text.replies import calls_of, tool
from tests.text.steering import Steered, allowed

DATA = files("mistral_common") / "data"
TEXT = "Héllo  wörld, 日本語 🙂\n\tend"
SWITCH = {
    "type": "object",
    "properties": {"on": {"type": "boolean"}, "room": {"enum": ["café", "hall"]}},
    "required": ["on", "room"],
    "additionalProperties": False,
}
TOOLS = [tool("switch", SWITCH, description="Turn a light on or off.")]
QUESTION = {"role": "user", "content": "What does [INST] mean?"}


def write_tekken(folder, version):
    """The first 8,000 tokens. The package has no file as new as v13, so that one is relabelled."""
    content = json.loads((DATA / "tekken_240718.json").read_text())
    content["vocab"] = content["vocab"][:8000]
    content["config"] |= {"default_vocab_size": 9000, "num_vocab_tokens": 8000, "version": version}
    if version == "v13":
        names = [entry["token_str"] for entry in Tekkenizer.DEPRECATED_SPECIAL_TOKENS]
        names += ["[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]"]
        content["special_tokens"] = [
            {"rank": rank, "token_str": name, "is_control": True} for rank, name in enumerate(names)
        ]
    (folder / "tekken.json").write_text(json.dumps(content))


def write_sentencepiece(folder):
    shutil.copy(DATA / "mistral_instruct_tokenizer_240323.model.v3", folder / "tokenizer.model.v3")


@pytest.fixture(scope="module", params=["tekken v3", "tekken v13", "sentencepiece v3"])
def folder(request, tmp_path_factory):
    kind, version = request.param.split()
    folder = tmp_path_factory.mktemp(kind)
    if kind == "tekken":
        write_tekken(folder, version)
    else:
        write_sentencepiece(folder)
    size = 9000 if kind == "tekken" else 32768
    return write_tiny_model(folder, "llama", vocab_size=size, hidden_size=96)


@pytest.fixture(scope="module")
def llm(folder):
    options = {"kv_cache_memory_bytes": "16M", "logits_processors": [Steered]}
    with LLM(folder, tokenizer_mode="mistral", **options) as llm:
        yield llm


@pytest.fixture(scope="module")
def tokenizer(llm):
    return llm.get_tokenizer()


def prompt_ids(llm, messages, **options):
    (result,) = llm.chat(messages, SamplingParams(max_tokens=1), use_tqdm=False, **options)
    return result.prompt_token_ids


def library_ids(tokenizer, messages, **options):
    request = ChatCompletionRequest.from_openai(messages, **options)
    return tokenizer.mistral_tokenizer.encode_chat_completion(request).tokens


def history(call_id, **assistant):
    call = {"id": call_id, "function": {"name": "switch", "arguments": '{"on": true}'}}
    return [
        {"role": "system", "content": "Be brief."},
        QUESTION,
        {"role": "assistant", "tool_calls": [call], **assistant},
        {"role": "tool", "tool_call_id": call_id, "content": "done"},
    ]


def test_text_and_tokens(tokenizer):
    inner = tokenizer.mistral_tokenizer.instruct_tokenizer.tokenizer
    ids = tokenizer.encode(TEXT)
    assert ids == inner.encode(TEXT, bos=True, eos=False)
    assert tokenizer.decode(ids, skip_special_tokens=True) == TEXT
    assert tokenizer.convert_tokens_to_ids(tokenizer.convert_ids_to_tokens(ids)) == ids
    assert tokenizer.convert_tokens_to_string(tokenizer.tokenize(TEXT)) == TEXT
    assert len(tokenizer.get_vocab()) == len(tokenizer) == inner.n_words
    assert (tokenizer.eos_token, tokenizer.eos_token_id) == ("</s>", inner.eos_id)
    (marker,) = tokenizer.encode("[TOOL_CALLS]", False)
    assert marker in tokenizer.all_special_ids
    assert tokenizer.token_bytes(marker) == b"[TOOL_CALLS]"
    assert tokenizer.token_bytes(len(tokenizer)) == b""


def test_incremental_decoding_matches_the_library(tokenizer):
    rng = random.Random(0)
    start = tokenizer.encode("a", False)
    whole_characters = [
        i
        for i in range(len(tokenizer))
        if "\ufffd" not in tokenizer.decode(i) and i not in tokenizer.all_special_ids
    ]
    for _ in range(50):
        ids = [*rng.choices(whole_characters, k=8), *tokenizer.encode(TEXT)]
        detokenizer = Detokenizer(tokenizer.pieces.without_special)
        text = "".join(detokenizer.decode([i]) for i in ids)
        assert "a" + text == tokenizer.mistral_tokenizer.decode(start + ids)


def test_chats_have_the_library_s_ids(llm, tokenizer):
    messages = history("a1b2c3d4e")
    expected = library_ids(tokenizer, messages, tools=TOOLS)
    assert prompt_ids(llm, messages, tools=TOOLS) == expected
    assert tokenizer.apply_chat_template(messages, tools=TOOLS) == expected
    assert expected.count(tokenizer.convert_tokens_to_ids("[INST]")) == 1  # not the user's

    messages = [QUESTION, {"role": "assistant", "content": "It means"}]
    ids = prompt_ids(llm, messages, continue_final_message=True, add_generation_prompt=False)
    assert ids == library_ids(tokenizer, messages, continue_final_message=True)


def test_a_history_from_another_model_is_taken(llm, tokenizer):
    messages = history("call_0123456789abcdef", content="Let me see.", reasoning="Hm.")
    text = tokenizer.decode(prompt_ids(llm, messages, tools=TOOLS))
    assert '{"on": true}' in text
    assert ("[THINK]Hm.[/THINK]" in text) == ("[THINK]" in tokenizer.all_special_tokens)


def test_a_jinja_template_replaces_the_library_s(llm, tokenizer):
    ids = prompt_ids(llm, [QUESTION], chat_template="{{ bos_token }}[INST]Hi[/INST]")
    assert ids == library_ids(tokenizer, [{"role": "user", "content": "Hi"}])


def test_refusals(llm, tokenizer):
    with pytest.raises(ValidationError, match="Mistral's tokenizer refuses"):
        prompt_ids(llm, [QUESTION, {"role": "narrator", "content": "Meanwhile"}])
    with pytest.raises(ValidationError, match="no place for documents"):
        tokenizer.apply_chat_template([QUESTION], documents=[{"text": "a"}])


def test_a_million_spaces_are_refused_by_tekken(tmp_path):
    write_tekken(tmp_path, "v3")
    with pytest.raises(ValidationError, match="run of whitespace"):
        get_tokenizer(tmp_path).encode(" " * 2**20 + "a")


def generate(llm, constraint, **fields):
    params = SamplingParams(n=4, seed=0, max_tokens=400, structured_outputs=constraint, **fields)
    (result,) = llm.chat([QUESTION], params, tools=TOOLS, use_tqdm=False)
    assert {output.finish_reason for output in result.outputs} == {"stop"}
    return [output.text for output in result.outputs]


def test_constraints(llm):
    for text in generate(llm, {"json": SWITCH}):
        jsonschema.validate(json.loads(text), SWITCH)
    assert set(generate(llm, {"choice": ["🙂 yes", " no"]})) <= {"🙂 yes", " no"}


def test_tool_calls_in_the_tokenizer_s_own_form(llm, tokenizer):
    chosen = ReplyFormat.choose(tokenizer)
    plan = ReplyPlan(chosen, TOOLS, "required", parallel=False)
    assert chosen.tool_parser == "mistral"
    assert plan.keeps_special_tokens
    fields = {"skip_special_tokens": False, "spaces_between_special_tokens": False}
    for text in generate(llm, plan.constraint(), **fields):
        ((name, arguments),) = calls_of(plan.parser("").parse(text))
        assert name == "switch"
        jsonschema.validate(arguments, SWITCH)

    is_newer = "[ARGS]" in tokenizer.all_special_tokens
    assert (chosen.reasoning and chosen.reasoning[:2]) == (
        ("[THINK]", "[/THINK]") if is_newer else None
    )
    form = "switch[ARGS]%s" if is_newer else '[{"name": "switch", "arguments": %s}]'
    calls = ["[TOOL_CALLS]" + form % a for a in ('{"on": true, "room": "café"}', '{"on": 1}')]
    assert allowed(llm, ReplyPlan(chosen, TOOLS).constraint(), ["Hi", *calls]) == ["Hi", calls[0]]


def reads_mistral(folder, **options):
    return "[INST]" in get_tokenizer(folder, **options).all_special_tokens


def test_choosing_the_mode(small_folder):
    with pytest.raises(ModelLoadError, match=r"has no tekken\.json"):
        get_tokenizer(small_folder, tokenizer_mode="mistral")
    write_sentencepiece(small_folder)
    assert not reads_mistral(small_folder)
    assert reads_mistral(small_folder, tokenizer_mode="mistral")
    (small_folder / "consolidated-00001-of-00002.safetensors").touch()
    assert reads_mistral(small_folder)
    assert not reads_mistral(small_folder, tokenizer_mode="hf")


def test_a_missing_library_gives_the_install_command(small_folder, monkeypatch):
    write_sentencepiece(small_folder)
    (small_folder / "consolidated.safetensors").touch()
    monkeypatch.setitem(sys.modules, "mistral_common", None)
    with pytest.raises(ConfigError, match=r"pip install '\.\[mistral\]'"):
        get_tokenizer(small_folder, tokenizer_mode="mistral")
    assert not reads_mistral(small_folder)


def test_a_damaged_file_is_named(tmp_path):
    (tmp_path / "tekken.json").write_text('{"config": ')
    with pytest.raises(ModelLoadError, match=r"Cannot read .*tekken\.json"):
        get_tokenizer(tmp_path)
