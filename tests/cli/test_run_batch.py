"""`run-batch` resumes its own output, and destroys no other file."""

import fcntl
import json
import os
import shutil
import signal
import threading

import pytest

from paceline.cli import main
from tests.support.adapters import write_adapter
from tests.support.models import write_tiny_model
from tests.support.tokenizers import write_tiny_tokenizer

RELEASED_RESULT = (
    '{"id":"batch_req_0123456789abcdef0123456789abcdef","custom_id":"a",'
    '"response":{"status_code":200,"request_id":"1","body":{}},"error":null}\n'
)


def request(custom_id, prompt="Hi", **body):
    body = {"prompt": prompt, "max_tokens": 8, "ignore_eos": True, **body}
    return json.dumps({"custom_id": custom_id, "url": "/v1/completions", "body": body}) + "\n"


class Job:
    def __init__(self, folder):
        self.folder, self.model = folder, folder / "model"
        self.input, self.output = folder / "in.jsonl", folder / "out.jsonl"
        self.flags = ["--seed=1", "--enable-lora", f"--lora-modules=mine={folder / 'adapter'}"]

    def run(self, *flags):
        words = [self.model, "-i", self.input, "-o", self.output, *self.flags, *flags]
        words += ["--platform=cpu", "--cpu-threads=1", "--kv-cache-memory-bytes=8M"]
        handler = signal.getsignal(signal.SIGTERM)
        try:
            return main(["run-batch", *map(str, words)])
        finally:
            signal.signal(signal.SIGTERM, handler)

    def lines(self):
        lines = self.output.read_text().splitlines(keepends=True)
        by_id = {json.loads(line)["custom_id"]: line for line in lines}
        assert len(by_id) == len(lines)
        return by_id


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    job = Job(tmp_path_factory.mktemp("batch"))
    write_tiny_tokenizer(write_tiny_model(job.model, "llama"))
    write_adapter(job.folder, job.model, seed=1)
    job.input.write_text("".join([*map(request, "abcd"), request("adapted", model="mine")]))
    assert job.run() == 0
    return job


@pytest.fixture
def job(finished, tmp_path):
    return Job(shutil.copytree(finished.folder, tmp_path / "job"))


def text_of(line):
    return json.loads(line)["response"]["body"]["choices"][0]["text"]


def test_a_resumed_run_redoes_only_what_is_cut_or_changed(job):
    before = job.lines()
    job.output.write_text("".join(before[n] for n in ("a", "b", "adapted", "c")) + before["d"][:50])
    job.output.chmod(0o640)
    respaced = json.dumps(json.loads(request("a")), separators=(",", ":")) + "\r\n"
    lines = [request("d"), request("c", "Ho"), request("b"), respaced]
    job.input.write_text("".join([*lines, request("adapted", model="mine")]))
    write_adapter(job.folder, job.model, seed=2)

    assert job.run("--max-num-seqs=3", "--kv-offloading-size=0.1") == 0
    after = job.lines()
    assert list(before) == [*"abcd", "adapted"] and list(after) == [*"dcba", "adapted"]
    assert {name for name in after if after[name] == before[name]} == {"a", "b"}
    assert len({text_of(after[name]) for name in "abd"}) == 3  # no draw is repeated
    assert (job.folder / "out.jsonl.1.bak").read_text() == before["adapted"] + before["c"]
    assert job.output.stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize("tail", ["", "\n", '\n{"i', "\n\0\0\0"])
def test_a_finished_run_is_left_whole(job, tail):
    whole = job.output.read_text()
    job.output.write_text(whole.rstrip() + tail)
    assert job.run() == 0 and job.output.read_text() == whole


def test_other_weights_keep_no_result(job, caplog):
    before = job.output.read_text()
    write_tiny_model(job.model, "llama", intermediate_size=32)
    caplog.set_level("INFO", "paceline")
    job.flags = ["--seed=1", "--enable-log-requests", "--max-log-len=0"]
    assert job.run() == 0
    assert "SamplingParams" in caplog.text and "'Hi'" not in caplog.text
    assert not set(job.lines().values()) & set(before.splitlines(keepends=True))
    assert (job.folder / "out.jsonl.1.bak").read_text() == before


@pytest.mark.parametrize("flag", ["--lora-modules=typo=./nowhere", "--max-lora-rank=1"])
def test_a_start_that_fails_leaves_the_output(job, capsys, flag):
    before = job.output.read_bytes()
    assert job.run("--overwrite", flag) == 1
    assert "adapter" in capsys.readouterr().err and job.output.read_bytes() == before


@pytest.mark.parametrize("content", [RELEASED_RESULT, RELEASED_RESULT[:60], "notes", "\0\0"])
def test_other_files_are_not_touched(job, capsys, content):
    job.output.write_text(content)
    assert job.run() == 1
    assert "--overwrite" in capsys.readouterr().err and job.output.read_text() == content


@pytest.mark.parametrize("flags", [[], ["--overwrite"]])
def test_swapped_files_are_not_touched(job, capsys, flags):
    job.input, job.output = job.output, job.input
    before = job.output.read_bytes()
    assert job.run(*flags) == 1
    assert "swapped" in capsys.readouterr().err and job.output.read_bytes() == before


def test_two_runs_cannot_share_an_output(job, capsys):
    with job.output.open("ab") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert job.run() == 1
    assert "Another run" in capsys.readouterr().err


def test_errors_name_their_cause_and_a_run_of_only_errors_fails(job, capsys):
    causes = {
        "surrogate": (request("surrogate", "a\ud83d"), r"\ud83d, which is half of a character"),
        "nan": (request("nan", temperature=float("nan")), "NaN"),
        "latin": (request("latin", "caf#").replace("#", "\xe9"), "UTF-8"),
        "text": ('{"custom_id": "text", "url": "/tokenize", "body": "{}"}\n', "got `str`"),
        "later": (request("later", background=True), "in a batch file"),
    }
    job.output.write_text(RELEASED_RESULT)
    job.input.unlink()
    os.mkfifo(job.input)
    content = "".join(line for line, _ in causes.values()).encode("latin-1")
    threading.Thread(target=job.input.write_bytes, args=[content], daemon=True).start()
    assert job.run("--overwrite") == 1
    assert "No line succeeded" in capsys.readouterr().err
    results = job.lines()
    assert results.keys() == causes.keys()
    for name, (_, cause) in causes.items():
        assert cause in json.loads(results[name])["error"]["message"]
