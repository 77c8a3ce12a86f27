"""The commands that load a model themselves, run as a user runs them."""

import json
import subprocess

import psutil
import pytest

import paceline
from tests.server.launch import HELLO, TOY_FLAGS, is_gone, run, start, wait_for


def batch_line(custom_id, url="/v1/completions", **body):
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": body})


def test_help_imports_nothing_heavy():
    result = run("--help", env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "paceline.cli" in imported and not imported & {"torch", "numpy", "starlette", "msgspec"}
    assert "run-batch" in result.stdout
    assert run("--version").stdout == f"{paceline.__version__}\n"


@pytest.mark.parametrize(
    "command",
    [
        "serve",
        "generate",
        "chat",
        "complete",
        "run-batch",
        "bench latency",
        "bench throughput",
        "bench serve",
    ],
)
def test_each_command_has_help(command):
    assert run(*command.split(), "--help").stdout.startswith(f"usage: paceline {command}")


def test_generate(smollm):
    result = run(
        "generate", smollm, "The capital of France is", "--temperature", 0, "--max-tokens", 2
    )
    assert (result.returncode, result.stdout) == (0, " Paris.\n")


def test_generate_a_chat_reply_from_standard_input(smollm):
    words = ("generate", smollm, "-", "--chat", "--top-k=1")
    result = run(*words, stdin=HELLO[0]["content"], env={"VLLM_USE_V1": "1"})
    assert result.stdout == "The capital of France is Paris.\n"
    assert "VLLM_USE_V1 has no effect" in result.stderr


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("sevre", "not a command"),
        ("bench", "bench latency"),
        ("serve ./no/such/folder --port 0", "no/such/folder"),
        ("serve {model} --port 0 --hf-overrides.model_type=unheard", "unheard"),
        ("serve {model} --port 0 --ssl-certfile no.pem", "--ssl"),
        ("serve {model} --port 0 --reasoning-parser qwen", "qwen3"),
        ("serve {model} --port 0 --reasoning-config.reasoning_end_str X", "reasoning_start_str"),
        ("generate {model}", "PROMPT is needed"),
        ("generate {model} Hi --temperature 9", "temperature"),
        ("generate {model} Hi --dtype int3", "dtype"),
        ("run-batch {model} -i no.jsonl -o out.jsonl", "Cannot read no.jsonl"),
        ("bench latency {model} --batch-size 0", "--batch-size"),
        ("bench throughput {model} --output-json no/such/out.json", "Cannot write"),
    ],
)
def test_a_mistake_gets_a_short_message(smollm, line, complaint):
    result = run(*line.format(model=smollm).split())
    assert result.returncode in (1, 2) and result.stdout == ""
    assert complaint in result.stderr and len(result.stderr.splitlines()) <= 2


def test_run_batch_fails_bad_lines_alone(smollm, tmp_path):
    greedy = {"temperature": 0, "max_tokens": 8}
    lines = [
        batch_line("chat", "/v1/chat/completions", messages=HELLO, **greedy),
        "",
        '{"custom_id": "cut short", ',
        batch_line("bad id", prompt=[-1]),
        batch_line("stream", prompt="Hi", stream=True),
        batch_line("route", "/v1/audio/speech", input="Hi"),
        batch_line("huge", prompt="x" * 2**24),
        "  ",
        batch_line("messages", "/v1/messages", model=smollm, messages=HELLO, **greedy),
    ]
    requests, results = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    requests.write_text("\r\n".join(lines), "utf-8-sig")
    assert "input file" in run("run-batch", smollm, "-i", requests, "-o", requests).stderr
    done = run("run-batch", "--model", smollm, "-i", requests, "-o", results)
    assert done.returncode == 0 and "Wrote 7 results" in done.stderr and "5 failed" in done.stderr
    records = [json.loads(line) for line in results.read_text().splitlines()]
    failures = [
        (record["custom_id"], record["response"]["status_code"], record["error"]["message"][:6])
        for record in records
        if record["error"]
    ]
    assert sorted(failures, key=lambda failure: failure[2]) == [
        (None, 400, "Line 3"),
        ("bad id", 400, "Line 4"),
        ("stream", 400, "Line 5"),
        ("route", 404, "Line 6"),
        (None, 413, "Line 7"),
    ]
    bodies = {record["custom_id"]: record["response"]["body"] for record in records}
    text = bodies["chat"]["choices"][0]["message"]["content"]
    assert text == bodies["messages"]["content"][0]["text"] == "The capital of France is Paris."


def test_run_batch_writes_as_it_goes_and_stops_on_sigterm(smollm, tmp_path):
    requests, results = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    long = batch_line("long", prompt="Hi", n=64, max_tokens=8000, ignore_eos=True)
    requests.write_text(f"{long}\n{batch_line('short', prompt='Hi')}\n", "utf-16")
    words = ("run-batch", smollm, *TOY_FLAGS, "--max-num-seqs=128", "-i", requests, "-o", results)
    with start(*words, stderr=subprocess.PIPE) as process:
        try:
            wait_for(lambda: results.exists() and results.read_text().endswith("\n"))
            children = psutil.Process(process.pid).children()
        finally:
            process.terminate()
        assert "Traceback" not in process.communicate(timeout=60)[1]
    assert process.returncode == 143 and all(map(is_gone, children))
    assert json.loads(results.read_text())["custom_id"] == "short"


def bench(command, model, tmp_path, flags):
    path = tmp_path / "figures.json"
    result = run(
        "bench", command, "--model", model, *TOY_FLAGS, *flags.split(), "--output-json", path
    )
    assert result.returncode == 0, result.stderr
    return json.loads(path.read_text())


def test_bench_latency(smollm, tmp_path):
    figures = bench(
        "latency", smollm, tmp_path, "--output-len 4 --num-iters 3 --num-iters-warmup 1"
    )
    assert len(figures["latencies"]) == 3
    assert figures["percentiles"]["50"] == sorted(figures["latencies"])[1]


def test_bench_replaces_earlier_figures_and_no_other_file(tmp_path):
    path = tmp_path / "file.json"
    words = "bench", "latency", "./no/model", "--output-json", path
    path.write_text('{"avg_latency": 1}')
    assert "no/model" in run(*words).stderr
    path.write_text('[{"conversations": []}]')
    assert "Name another file" in run(*words).stderr


def test_bench_throughput(smollm, tmp_path):
    flags = "--num-prompts 5 --input-len 10 --output-len 4 --n 2 --skip-tokenizer-init"
    figures = bench("throughput", smollm, tmp_path, flags)
    assert (figures["total_output_tokens"], figures["total_num_tokens"]) == (40, 90)
    assert figures["tokens_per_second"] == 90 / figures["elapsed_time"]


def test_vllms_module_runs_the_server():
    done = run("run", "-m", "vllm.entrypoints.openai.api_server", "--model", "./none", "--port=0")
    assert done.returncode == 1 and "paceline serve: error" in done.stderr


def test_run_shows_where_a_script_failed(tmp_path):
    (script := tmp_path / "script.py").write_text("\nopen('/no/such/file')")
    with start("run", script, stderr=subprocess.PIPE) as process:
        assert 'script.py", line 2' in process.communicate()[1] and process.returncode == 1
    missing = run("run", tmp_path / "none.py")
    assert missing.returncode == 1 and "No such file" in missing.stderr
