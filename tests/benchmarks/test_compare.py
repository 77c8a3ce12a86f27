"""The comparison command, on a tiny model. These check what it runs and reports, not any speed."""

import json
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
from transformers import AutoConfig

from benchmarks.compare.__main__ import settled_rate
from benchmarks.compare.ceiling import ceiling
from benchmarks.compare.models import SHAPES, find_model
from benchmarks.compare.report import Report
from benchmarks.compare.workloads import SETS, WORKLOADS
from tests.models.test_families import write


@pytest.fixture
def compare(pytestconfig):
    def run(*arguments):
        command = [sys.executable, "-m", "benchmarks.compare", *map(str, arguments)]
        options = ["--options", '{"platform": "cpu", "cpu_threads": 1}']
        return subprocess.run(
            command + options, cwd=pytestconfig.rootpath, capture_output=True, text=True
        )

    return run


def test_every_workload_is_timed_beside_a_checkout_though_another_peer_fails(
    compare, tiny_llama, tmp_path, pytestconfig
):
    package = tmp_path / "copy" / "src" / "paceline"
    shutil.copytree(pytestconfig.rootpath / "src" / "paceline", package)
    (package / "version.py").write_text('__version__ = "7.7.7"\n')
    peers = "--checkout", tmp_path / "copy", "--llama-cpp", shutil.which("false")
    rates = tmp_path / "rates.jsonl"
    runs = "--shrink", 100, "--rounds", 2, "--min-seconds", 0
    result = compare(tiny_llama, *peers, *runs, "--output", rates)

    assert "checkout 7.7.7" in result.stdout
    assert result.returncode == 1
    [_, failure] = result.stderr.splitlines()
    assert "llama.cpp stopped" in failure
    rows = [json.loads(line) for line in rates.read_text().splitlines()]
    assert [row["figure"] for row in rows] == SETS["gpu"] and len(rows) == 11
    for row in rows:
        counts = {name: len(samples) for name, samples in row["samples"].items()}
        assert counts == {"paceline": 2, "checkout": 2}


def test_a_workload_that_is_too_long_is_refused_before_any_engine_starts(compare, tiny_llama):
    result = compare(tiny_llama, "--workloads", "long_prefill")
    assert result.returncode == 1 and "needs a context of 32,001" in result.stderr


def test_a_model_with_an_op_that_runs_plainly_is_not_timed(compare, tmp_path):
    model = write(tmp_path, "olmoe with clipping")
    result = compare(model, "--workloads", "cpu_decode")
    assert result.returncode == 1 and "tok/s" not in result.stdout
    assert "have no kernel, so a timing would mislead: clamp" in result.stdout + result.stderr


def test_a_ratio_is_the_median_over_pairs_of_runs_and_can_fail(capsys):
    report = Report(least_ratio=0.97, output=None, label=None)
    report.add("m", "decode", {"paceline": [100, 50, 96], "old": [100, 50, 200]}, "tok/s")
    report.add("m", "prefill", {"paceline": [96, 48, 300], "old": [100, 50, 200]}, "tok/s")
    report.add("m", "cold_start", {"paceline": [8], "old": [4]}, "s")
    assert report.failures == ["m: prefill is 0.960x of old's."]
    assert "0.500x" in capsys.readouterr().out.splitlines()[-1]


def test_a_run_in_which_the_peer_compiles_is_repeated_with_other_prompts():
    prompts, seconds = [], [9.0, 5.0, 2.0]

    def generate(batch):
        prompts.append(str(batch.prompts))
        return seconds[len(prompts) - 1], [[0] * count for count in batch.output_lengths]

    peer = SimpleNamespace(generate=generate, contender=SimpleNamespace(name="vLLM"))
    peer.count_compilations = lambda: min(len(prompts), 2)
    assert settled_rate(peer, WORKLOADS["decode"], 1000, 0) == 256 / 2.0
    assert len(set(prompts)) == 3


def batches_of(name, run):
    batches = []

    def generate(batch):
        batches.append(batch)
        return 2.0, [[7] * length for length in batch.output_lengths]

    return batches, WORKLOADS[name].rate(generate, 50_000, run)


def test_only_the_cached_workloads_repeat_their_prompts():
    for name, workload in WORKLOADS.items():
        first, again, second = (batches_of(name, run)[0][-1].prompts for run in (0, 0, 1))
        assert first == again
        assert (first[0][:16] == second[0][:16]) == workload.cached


def test_rates_count_the_stated_tokens_over_the_timed_batches():
    assert batches_of("prefill", 0)[1] == 8 * 4096 / 2
    assert batches_of("long_decode", 0)[1] == 2 * 256 / 2
    turns, rate = batches_of("agent", 0)
    assert rate == 8 * 16 * 64 / (8 * 2)
    assert [len(turn.prompts[3]) for turn in turns] == [8500 + 564 * n for n in range(8)]
    assert turns[1].prompts[3][:8564] == turns[0].prompts[3] + [7] * 64


@pytest.mark.parametrize("shape", SHAPES)
def test_transformers_reads_each_shape_cut_to_six_layers(shape, tmp_path):
    config = AutoConfig.from_pretrained(find_model(shape, tmp_path, layers=6).folder)
    assert config.get_text_config().num_hidden_layers == 6


def test_a_latent_cache_is_sized_by_its_rows(tmp_path):
    assert find_model("glm-4.7-flash", tmp_path).cache_bytes_per_token == 47 * 576 * 2
    assert find_model("deepseek-v3.2", tmp_path, 4).cache_bytes_per_token == 4 * (576 + 128) * 2


def test_a_ceiling_is_set_by_the_bytes_in_decode_and_by_the_products_in_prefill(tmp_path):
    """Llama-3.1-8B has 6.98 billion weights in its layers, and 0.53 in its head."""
    model = find_model("llama-3.1-8b", tmp_path)
    decode, prefill = (
        ceiling(model, WORKLOADS[x], 4e12, 8e14) for x in ("decode", "short_prefill")
    )
    assert decode == pytest.approx(4e12 / (2 * 7.51e9), rel=0.01)
    assert prefill == pytest.approx(8e14 / (2 * 6.98e9), rel=0.02)
