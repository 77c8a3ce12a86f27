"""Images by every way in: SmolVLM's processor before a toy, and then the real model."""

import json
import os
import pty
import resource
import subprocess
from functools import partial

import anthropic
import msgspec
import openai
import psutil
import pytest
import torch

from paceline import LLM, SamplingParams
from paceline.exceptions import ValidationError
from tests.server.launch import TOY_FLAGS, run, serving, start, strict_json, together
from tests.support.pictures import as_file, as_url, asking, disc, image_part

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
TINY = {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 64}
TINY |= {"num_attention_heads": 1}
ONE_TILE = {"do_image_splitting": False}
FLAGS = [*TOY_FLAGS, f"--hf-overrides.vision_config={json.dumps(TINY)}"]
FLAGS += [f"--mm-processor-kwargs={json.dumps(ONE_TILE)}", "--max-model-len=8192"]
RED, BLUE = as_url(disc("red")), as_url(disc("blue"))
CHAT = "/v1/chat/completions"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    (folder / "red.png").write_bytes(as_file(disc("red")))
    return folder


@pytest.fixture(scope="module")
def seeing(folder):
    flags = [f"--allowed-local-media-path={folder}", "--limit-mm-per-prompt.image=3"]
    flags += ["--enable-prompt-tokens-details", "--enable-log-requests", "--deterministic"]
    flags += ["--served-model-name=toy", "--block-size=16"]
    flags += ["--num-gpu-blocks-override=1024"]
    limit = partial(resource.setrlimit, resource.RLIMIT_DATA, (2**31, 2**31))
    with serving(folder, SMOLVLM, *FLAGS, *flags, may_log_errors=True, preexec_fn=limit) as server:
        yield server


def tiled(edge):
    return {"mm_processor_kwargs": {"do_image_splitting": True, "size": {"longest_edge": edge}}}


def scores(reply):
    return [token["logprob"] for token in reply["choices"][0]["logprobs"]["content"]]


def cached(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_two_images_share_no_cache_and_one_image_does(seeing, folder):
    urls = RED, BLUE, f"file://{folder}/red.png"
    settings = {"logprobs": True, "n": 2, "temperature": 1, "seed": 0}
    red, blue, again = (seeing.chat(asking(image_part(url), "Hue?"), **settings) for url in urls)
    assert scores(red) == scores(again) != scores(blue)
    assert (cached(blue), cached(again)) == (0, 64)


def test_each_api_makes_the_same_prompt(seeing):
    """Each but the first finds the image in the cache, and counts what it then runs."""
    messages, salt = asking(image_part(RED), "What?"), {"cache_salt": "apis"}
    reply = seeing.chat(messages, return_token_ids=True, **salt)
    assert seeing.post("/tokenize", messages=messages)["tokens"] == reply["prompt_token_ids"]
    count = reply["usage"]["prompt_tokens"]

    with openai.OpenAI(base_url=f"{seeing.url}/v1", api_key="unused") as client:
        parts = [{"type": "input_image", "image_url": RED}, {"type": "input_text", "text": "What?"}]
        given = {"model": "toy", "input": [{"role": "user", "content": parts}]}
        usage = client.responses.create(**given, max_output_tokens=1, extra_body=salt).usage
        assert (usage.input_tokens, usage.input_tokens_details.cached_tokens) == (count, 64)
        assert client.responses.input_tokens.count(**given).input_tokens == count

    with anthropic.Anthropic(base_url=seeing.url, api_key="unused") as client:
        source = {"type": "base64", "media_type": "image/png", "data": RED.split(",")[1]}
        given = {"model": "toy", "messages": asking({"type": "image", "source": source}, "What?")}
        usage = client.messages.create(**given, max_tokens=1, extra_body=salt).usage
        assert (usage.input_tokens, usage.cache_read_input_tokens) == (count - 64, 64)
        assert client.messages.count_tokens(**given).input_tokens == count

    tokens = seeing.post("/tokenize", messages=messages, **tiled(1024))["tokens"]
    assert tokens.count(*seeing.tokens("<image>")) == 5 * 64


def test_a_tools_result_shows_its_image(seeing):
    call = {"type": "tool_use", "id": "t", "name": "look", "input": {}}
    image = {"type": "image", "source": {"type": "url", "url": RED}}
    result = {"type": "tool_result", "tool_use_id": "t", "content": [image], "is_error": True}
    history = [*asking("Look."), {"role": "assistant", "content": [call]}, *asking(result)]
    usage = seeing.post("/v1/messages", model="toy", messages=history, max_tokens=1)["usage"]
    assert "Tool: Error:<image><end_of_utterance>" in seeing.log()
    cached = usage["cache_read_input_tokens"] + usage["cache_creation_input_tokens"]
    assert usage["input_tokens"] + cached > 64 + 20

    output = [{"type": "input_image", "image_url": RED}]
    items = [
        {"role": "user", "content": "Look."},
        {"type": "function_call", "call_id": "t", "name": "look", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "t", "output": output},
    ]
    usage = seeing.post("/v1/responses", input=items, max_output_tokens=1)["usage"]
    assert "Tool:<image><end_of_utterance>" in seeing.log() and usage["input_tokens"] > 64 + 20


def test_stored_responses_keep_their_images_until_truncation_drops_them(seeing):
    part, counts, earlier = {"type": "input_image", "image_url": BLUE}, [], None
    body = {"input": [{"role": "user", "content": [part]}], "max_output_tokens": 1}
    for _ in range(3):
        reply = seeing.post("/v1/responses", **body, previous_response_id=earlier)
        earlier = reply["id"]
        counts.append(reply["usage"]["input_tokens"] // 64)
    assert counts == [1, 2, 3]
    listed = seeing.http.get(f"/v1/responses/{earlier}/input_items").json()["data"]
    assert listed[0]["content"] == [part | {"detail": "auto"}]
    body["previous_response_id"] = earlier
    assert "limit_mm_per_prompt allows 3" in seeing.refusal("/v1/responses", **body)["message"]
    assert seeing.post("/v1/responses", **body, truncation="auto")["usage"]["input_tokens"] > 64


def test_bad_media_is_a_400_and_typed_placeholders_are_text(seeing):
    broken = image_part(as_url(as_file(disc("red"))[:-300]))
    for messages, more, words in [
        (asking(image_part(RED), broken), {}, "Image 2 (a data: URL) cannot be decoded"),
        (asking(image_part(f"{seeing.url}/health")), {}, "has no public address"),
        (asking({"type": "video_url", "video_url": {"url": RED}}), {}, "only text and images"),
        (asking(*[broken] * 3), tiled(4096), "context length"),  # so nothing was decoded
        (asking(*[broken] * 3), tiled(3072), "could take 279.0 MiB of the server's memory"),
        (asking(image_part(RED)), {"truncate_prompt_tokens": 40}, "cannot be cut"),
    ]:
        assert words in seeing.refusal(CHAT, messages=messages, **more)["message"]
    for parts in ["<image>" * 70], ["<image>", image_part(RED), "<ima", "ge><image>"]:
        assert seeing.chat(asking(*parts))["usage"]["completion_tokens"]
    assert seeing.metric("engine_restarts_total") == 0


def test_requests_take_turns_at_a_budget_that_holds_one(seeing, folder):
    """Whether it is answered, counted or refused, each gives back what it reserved for files."""
    good, gone = (asking(image_part(f"file://{folder}/{name}.png")) for name in ("red", "gone"))
    asks = [(CHAT, good), ("/tokenize", good), (CHAT, gone)] * 3
    post = seeing.http.post
    calls = [partial(post, path, json={"messages": m, "max_tokens": 1}) for path, m in asks]
    assert [reply.status_code for reply in together(*calls)] == [200, 200, 400] * 3


def test_chat_sends_image_files(seeing, folder):
    words = "chat", "--url", f"{seeing.url}/v1", "--max-tokens=1"
    assert run(*words, "--image", folder / "red.png", "-q", "Flag").returncode == 0
    assert "User:<image>Flag" in seeing.log()
    ours, theirs = pty.openpty()
    with start(*words, stdin=theirs, stdout=subprocess.PIPE) as process:
        os.write(ours, f"/image gone.png\n/image '{folder}/red.png'\nTyped\n\x04".encode())
        assert "Cannot read gone.png" in process.communicate(timeout=120)[0]
    os.close(ours), os.close(theirs)
    assert "User:<image>Typed" in seeing.log()


def test_a_request_with_an_image_outlives_the_engine(seeing):
    body = {"messages": asking(image_part(BLUE)), "max_tokens": 400, "ignore_eos": True}
    body |= {"temperature": 0, "logprobs": True}
    expected, found = scores(seeing.post(CHAT, **body)), []
    engine, *_ = psutil.Process(seeing.process.pid).children()
    engine.suspend()
    with seeing.http.stream("POST", CHAT, json=body | {"stream": True}) as reply:
        engine.kill()
        for line in reply.iter_lines():
            if '"logprob"' in line:
                found += scores(strict_json(line.removeprefix("data: ")))
    assert found == expected and seeing.metric("engine_restarts_total") == 1


def test_an_accelerator_starts_on_the_first_images_while_the_rest_are_decoded():
    overrides = TINY | {"num_key_value_heads": 1, "vision_config": TINY}
    options = {"load_format": "dummy", "hf_overrides": overrides, "max_model_len": 512}
    params = SamplingParams(temperature=0, max_tokens=2, logprobs=0)
    images = [disc((10 * number, 0, 0)) for number in range(25)]
    prompts = ["Text", *({"prompt": "<image>", "multi_modal_data": {"image": x}} for x in images)]
    broken = {"prompt": "<image>", "multi_modal_data": {"image": b"?"}}

    def logprobs():
        assert llm.reset_prefix_cache()
        return [output.outputs[0].cumulative_logprob for output in llm.generate(prompts, params)]

    with LLM(SMOLVLM, mm_processor_kwargs=ONE_TILE, platform="cpu", **options) as llm:
        engine, whole = llm.llm_engine, logprobs()
        engine.info = msgspec.structs.replace(engine.info, uses_host=False)
        with pytest.raises(ValidationError, match=r"Prompt 26 .*is not an image"):
            llm.generate([*prompts, broken], params)
        assert not engine.has_unfinished_requests()
        assert logprobs() == whole and len(set(whole)) == 26


def test_python_takes_objects_and_batch_files_take_urls(tmp_path):
    overrides = TINY | {"num_key_value_heads": 1, "vision_config": TINY}
    options = {"load_format": "dummy", "hf_overrides": overrides, "max_model_len": 512}
    params = SamplingParams(temperature=0, max_tokens=2, logprobs=0)
    with LLM(SMOLVLM, mm_processor_kwargs=ONE_TILE, **options) as llm:
        chats = [asking({"type": "image_pil", "image_pil": disc("red")}), asking(image_part(BLUE))]
        red, blue = llm.chat(chats, params)
        prompt = {"prompt": red.prompt, "multi_modal_data": {"image": disc("red")}}
        llm.reset_prefix_cache()
        [raw] = llm.generate(prompt, params)
        with pytest.raises(ValidationError, match=r"Prompt 1 .*Image 1 .*is not an image"):
            llm.generate([prompt, prompt | {"multi_modal_data": {"image": b"?"}}], params)
    assert raw.prompt_token_ids == red.prompt_token_ids == blue.prompt_token_ids
    raw, red, blue = (output.outputs[0].cumulative_logprob for output in (raw, red, blue))
    assert abs(raw - red) < 1e-5 < abs(red - blue)

    body = {"messages": chats[1], "max_tokens": 2, "temperature": 0, "logprobs": True}
    line = {"custom_id": "a", "method": "POST", "url": CHAT, "body": body}
    (tmp_path / "in").write_text(json.dumps(line))
    run("run-batch", SMOLVLM, *FLAGS, "-i", tmp_path / "in", "-o", tmp_path / "out")
    reply = json.loads((tmp_path / "out").read_text())["response"]["body"]
    assert sum(scores(reply)) == pytest.approx(blue, abs=1e-5)


@pytest.mark.slow
def test_smolvlm_describes_a_picture_as_transformers_does(tmp_path):
    from transformers import AutoModelForImageTextToText, AutoProcessor

    picture, question = disc("red", 600, 280), "Describe this picture."
    kwargs = {"size": {"longest_edge": 1024}}  # two tiles, and the whole
    with (
        serving(tmp_path, SMOLVLM) as server,
        openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused") as client,
    ):
        reply = client.chat.completions.create(
            model=SMOLVLM,
            messages=asking(picture, question),
            temperature=0,
            max_tokens=32,
            logprobs=True,
            extra_body={"mm_processor_kwargs": kwargs, "return_token_ids": True},
        )
    [choice] = reply.choices
    assert "red" in choice.message.content.lower() and "circle" in choice.message.content

    processor = AutoProcessor.from_pretrained(SMOLVLM)
    chat = asking({"type": "image"}, question)
    text = processor.apply_chat_template(chat, add_generation_prompt=True)
    inputs = processor(text=text, images=[picture], return_tensors="pt", **kwargs)
    assert inputs.input_ids[0].tolist() == reply.prompt_token_ids
    model = AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    ids = torch.tensor([reply.prompt_token_ids + choice.token_ids[:-1]])
    with torch.no_grad():
        logits = model(input_ids=ids, pixel_values=inputs.pixel_values).logits[0]
    theirs = logits[-len(choice.token_ids) :].log_softmax(-1)
    theirs = theirs.gather(1, torch.tensor(choice.token_ids)[:, None])[:, 0]
    ours = torch.tensor([token.logprob for token in choice.logprobs.content])
    assert (ours - theirs).abs().max() < 0.05
