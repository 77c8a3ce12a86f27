"""The real whisper-tiny on speech from Piper: its tokens, its server and its command."""

import io
import json
import re

import numpy as np
import openai
import psutil
import pytest
import torch

from paceline import LLM, SamplingParams
from paceline.media.audio import resample
from tests.server.launch import run, serving, together, wait_for
from tests.speech.voice import RATE, encode, read_aloud, sentence, words

MODEL = "openai/whisper-tiny"
PATH = "/v1/audio/transcriptions"
SENTENCES = [sentence(number) for number in range(4)]
SHORT = " ".join(SENTENCES[:2])
LONG = [SENTENCES[int(digit)] for digit in "0123203110213302130"]  # about a minute


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("whisper"), MODEL) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client:
        yield client


@pytest.fixture(scope="module")
def short():
    return "short.mp3", encode(read_aloud(SENTENCES[:2]), container="mp3", codec="libmp3lame")


@pytest.fixture(scope="module")
def long():
    return "long.wav", encode(read_aloud(LONG))


def test_it_gives_the_tokens_of_transformers():
    from transformers import WhisperFeatureExtractor, WhisperForConditionalGeneration

    samples = read_aloud(SENTENCES[:3])
    heard, header = resample(samples, RATE, 16_000), "<|startoftranscript|><|en|><|transcribe|>"
    texts = ["<|startoftranscript|>", header, f"<|startofprev|> Dr. Quill{header}<|notimestamps|>"]
    with LLM(MODEL) as llm:
        prompts = [{"prompt": x, "multi_modal_data": {"audio": (samples, RATE)}} for x in texts]
        results = llm.generate(prompts, SamplingParams(temperature=0, max_tokens=60))
    assert words(results[0].outputs[0].text) == words(" ".join(SENTENCES[:3]))

    network = WhisperForConditionalGeneration.from_pretrained(MODEL)
    features = WhisperFeatureExtractor()(heard, sampling_rate=16_000, return_tensors="pt")
    with torch.no_grad():
        encoded = network.model.encoder(features.input_features)
    earlier = torch.tensor(results[2].prompt_token_ids[:-4])
    settings = [{}, {"return_timestamps": True}, {"prompt_ids": earlier}]
    for result, setting in zip(results, settings, strict=True):
        [expected] = network.generate(
            encoder_outputs=encoded, task="transcribe", force_unique_generate_call=True, **setting
        )
        assert [*result.prompt_token_ids, *result.outputs[0].token_ids] == expected.tolist()


def test_every_format(client, short):
    def ask(form):
        create = client.audio.transcriptions.create
        return lambda: create(model=MODEL, file=short, response_format=form)

    plain, text, verbose, srt, vtt = together(
        *map(ask, ["json", "text", "verbose_json", "srt", "vtt"])
    )
    assert words(plain.text) == words(SHORT) and text == f"{plain.text}\n"
    assert plain.text.startswith("The farmer") and plain.usage.seconds == np.ceil(verbose.duration)
    assert verbose.language == "en" and words(verbose.text) == words(SHORT)
    assert verbose.duration == pytest.approx(len(read_aloud(SENTENCES[:2])) / RATE, abs=0.1)
    first, last = verbose.segments[0], verbose.segments[-1]
    assert first.start == 0 and verbose.duration - 1 < last.end <= verbose.duration + 0.01
    assert -1 < first.avg_logprob < 0 < first.no_speech_prob < 0.1 and first.temperature == 0
    assert srt.startswith("1\n00:00:00,000 --> 00:00:0") and vtt.startswith("WEBVTT\n\n00:00:00.0")
    for cues in (srt, vtt):
        lines = re.findall(r"--> [\d:.,]{12}\n(.+)\n\n", cues)
        assert lines == [segment.text.strip() for segment in verbose.segments]


def test_the_language_the_prompt_and_the_task_reach_the_model(client, short):
    def ask(create=client.audio.transcriptions.create, **fields):
        return create(model=MODEL, file=short, response_format="verbose_json", **fields)

    plain, guided = ask(language="en-GB"), ask(prompt="Here is what the farmer did.")
    assert words(guided.text) == words(SHORT)
    assert guided.segments[0].avg_logprob != plain.segments[0].avg_logprob
    assert ask(language="de", temperature=0.01).language == "de"
    translated = ask(client.audio.translations.create)
    assert translated.task == "translate" and words(translated.text) == words(SHORT)
    assert translated.segments[0].avg_logprob != plain.segments[0].avg_logprob


@pytest.mark.slow
def test_a_long_recording_loses_and_doubles_nothing_and_survives_a_restart(server, client, long):
    create = client.audio.transcriptions.create
    events = create(model=MODEL, file=long, stream=True, extra_body={"stream_include_usage": True})
    first = next(events)
    for child in psutil.Process(server.process.pid).children():
        child.kill()
    *deltas, done = first, *events
    assert {event.type for event in deltas} == {"transcript.text.delta"} and len(deltas) > 3
    assert done.type == "transcript.text.done" and done.usage.output_tokens > 150
    assert done.text == "".join(event.delta for event in deltas)
    assert done.text == "".join(event.choices[0]["delta"]["content"] for event in deltas)
    assert words(done.text) == words(" ".join(LONG))

    verbose = create(model=MODEL, file=long, response_format="verbose_json")
    assert verbose.text == done.text and len({one.seek for one in verbose.segments}) > 2
    said = np.cumsum([0, *(len(read_aloud([text])) / RATE for text in LONG)])
    for segment in verbose.segments:
        if segment.text.endswith("."):
            assert np.abs(said - segment.end).min() < 1


def test_a_streams_usage_comes_with_no_choices(client):
    file, more = ("quiet.wav", encode(np.zeros(8000), 8000)), {"stream_include_usage": True}
    create = client.audio.transcriptions.create
    *_, last, done = create(model=MODEL, file=file, stream=True, extra_body=more)
    assert last.choices[0]["finish_reason"] == "stop"
    assert (done.type, done.choices) == ("transcript.text.done", [])
    assert done.usage.total_tokens == 0  # silence never reaches the model


def test_silence_gives_no_text(client):
    file = "quiet.wav", encode(np.zeros(40 * 8000), 8000)
    reply = client.audio.transcriptions.create(
        model=MODEL, file=file, response_format="verbose_json"
    )
    assert (reply.text, reply.segments, reply.duration) == ("", [], 40)


@pytest.mark.slow
def test_a_client_that_leaves_frees_the_engine(server, long):
    fields = {"data": {"stream": "true", "cache_salt": "leaves"}, "files": {"file": long}}
    before = server.metric("generation_tokens_total")
    with server.http.stream("POST", PATH, **fields) as reply:
        assert "transcript.text.delta" in next(reply.iter_lines())
    wait_for(server.is_idle)
    assert server.metric("generation_tokens_total") - before < 180  # all of it has about 240


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"timestamp_granularities[]": ["segment", "word"]}, "timestamps of words"),
        ({"include[]": "logprobs"}, "`include`"),
        ({"use_beam_search": "true"}, "beam search"),
        ({"response_format": "diarized_json"}, "diarized_json"),
        ({"stream": "true", "response_format": "srt"}, "srt cannot be streamed"),
        ({"language": "elvish"}, "language must be one of af, am"),
        ({"language": ["en", "de"]}, "more than once"),
        ({"prompt": "a <|endoftext|>"}, "special tokens"),
        ({"temperature": "nan"}, "temperature"),
        ({"stream": "true", "top_p": "7"}, "top_p"),
        ({"stream": "true", "priority": "1"}, "priority"),
        ({str(number): "1" for number in range(70)}, "not a valid form"),
    ],
)
def test_what_cannot_be_given_is_refused_by_name(server, short, fields, message):
    reply = server.http.post(PATH, data=fields, files={"file": short})
    assert reply.status_code == 400 and message in reply.json()["error"]["message"]


def test_bad_bodies(server, short):
    def refusal(status=400, **request):
        reply = server.http.post(PATH, **request)
        assert reply.status_code == status, reply.text
        return reply.json()["error"]["message"]

    broken = {"file": ("notes.mp3", b"Dear reader" * 99)}
    assert "'notes.mp3' cannot be decoded" in refusal(data={"stream": "true"}, files=broken)
    assert "must be multipart/form-data" in refusal(json={"file": "a.wav"})
    assert "must be a file" in refusal(files={"file": (None, "/etc/hostname")})
    assert "`file`" in refusal(files={"audio": short})
    assert "does not exist" in refusal(404, data={"model": "other"}, files={"file": short})
    kind = {"content-type": "multipart/form-data; boundary=b"}
    assert "not a valid form" in refusal(content=b"--b\r\nContent-Dispos", headers=kind)
    assert "over the limit" in refusal(413, files={"file": ("big.wav", io.BytesIO(bytes(2**25)))})
    assert "cannot be decoded" in refusal(files={"file": ("big.wav", bytes(25 * 2**20))})


def test_text_routes_say_what_the_model_is_for(server):
    chat = {"messages": [{"role": "user", "content": "Hi"}]}
    for path, body in {"chat/completions": chat, "completions": {"prompt": "Hi"}}.items():
        assert "only transcribes speech" in server.refusal(f"/v1/{path}", **body)["message"]
    paths = server.http.get("/openapi.json").json()["paths"]
    assert list(paths[PATH]["post"]["requestBody"]["content"]) == ["multipart/form-data"]
    assert "/v1/completions" not in paths and "-F file=@speech.mp3" in server.log()


@pytest.mark.slow
def test_the_command(short, tmp_path, smollm):
    (path := tmp_path / short[0]).write_bytes(short[1])
    done = run("transcribe", path, "--model", MODEL, "--response-format", "json")
    reply = json.loads(done.stdout)
    assert words(reply["text"]) == words(SHORT) and reply["segments"][0]["start"] == 0
    assert "does not transcribe speech" in run("transcribe", path, "--model", smollm).stderr
    assert "test_whisper.py' cannot be decoded" in run("transcribe", __file__).stderr
