"""The suites that watch a whole process: start-up time, idle CPU and peak memory."""

import contextlib
import json
import socket
import statistics
import subprocess
import sys
import time
import urllib.request

import psutil

from benchmarks.compare.engines import ROOT
from benchmarks.compare.workloads import WORKLOADS
from benchmarks.cpu.quality import packed_sizes
from paceline import LLM

IDLE_SECONDS = 10
COMMAND = sys.executable, "-m", "paceline"

# Prints the process's own peak in kB. ru_maxrss would count the parent that it was forked from.
RUN_WORKLOADS = """
import json, sys
from benchmarks.compare.runner import time_batch
from benchmarks.compare.workloads import WORKLOADS
from paceline import LLM, SamplingParams
options, names, vocab_size = json.load(sys.stdin)
with LLM(enable_prefix_caching=False, **options) as llm:
    for name in names:
        WORKLOADS[name].rate(lambda b: time_batch(llm, SamplingParams, *b[:3]), vocab_size, 0)
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""


def engine_flags(bench):
    return [f"--{name.replace('_', '-')}={value}" for name, value in bench.options.items()]


def seconds_to_first_output(*arguments):
    start = time.perf_counter()
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([*COMMAND, *arguments], **pipes) as process:
        process.stdout.read(1)
        elapsed = time.perf_counter() - start
        process.stdout.read()
    assert process.returncode == 0
    return elapsed


def start_up(bench):
    generate = "generate", bench.args.model, "Once upon a", "--max-tokens=1", *engine_flags(bench)
    for name, arguments in (("command to first token", generate), ("paceline --help", ["--help"])):
        runs = [seconds_to_first_output(*arguments) for _ in range(1 + 2 * bench.args.rounds)]
        bench.report(name, f"{statistics.median(runs):.2f} s")


def complete_when_up(server, port):
    body = json.dumps({"prompt": "Once upon a", "max_tokens": 8}).encode()
    url, headers = f"http://127.0.0.1:{port}/v1/completions", {"Content-Type": "application/json"}
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    deadline = time.monotonic() + 120
    while server.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(OSError):
            return opener.open(urllib.request.Request(url, body, headers), timeout=60).close()
        time.sleep(0.2)
    sys.exit("The server did not answer.")


def idle_server(bench):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    serve = "serve", bench.args.model, "--host=127.0.0.1", f"--port={port}", *engine_flags(bench)
    silence = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with psutil.Popen([*COMMAND, *serve], **silence) as server:
        try:
            complete_when_up(server, port)
            time.sleep(1)
            processes = [server, *server.children(recursive=True)]
            before = sum(sum(process.cpu_times()[:2]) for process in processes)
            time.sleep(IDLE_SECONDS)
            used = sum(sum(process.cpu_times()[:2]) for process in processes) - before
        finally:
            server.terminate()
    bench.report("idle server", f"{used:.2f} s of CPU in {IDLE_SECONDS} s")


def weight_bytes(bench):
    """Of the matrices, as the engine packs them."""
    with packed_sizes() as sizes, LLM(bench.folder, **bench.options):
        return sum(sizes)


def peak_memory(bench):
    names, config = bench.args.workloads, bench.config
    job = json.dumps([{"model": str(bench.folder), **bench.options}, names, config["vocab_size"]])
    command = sys.executable, "-c", RUN_WORKLOADS
    peak = 1024 * int(subprocess.check_output(command, input=job.encode(), cwd=ROOT))
    tokens = max(WORKLOADS[name].requests * WORKLOADS[name].longest for name in names)
    head_dim = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    cache = tokens * config["num_hidden_layers"] * config["num_key_value_heads"] * head_dim * 4
    rest = peak - weight_bytes(bench) - cache
    bench.report("peak memory", f"{peak / 1e6:.0f} MB: {rest / 1e6:.0f} beyond weights and cache")
