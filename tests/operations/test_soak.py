"""A short, seeded run of each part of benchmarks/soak.py."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from paceline.process import child_environment

ROOT = Path(__file__).parents[2]


def soak(model, *options):
    options += (
        f"--model={model}",
        "--cpu-threads=1",
        "--hf-overrides.max_position_embeddings=4096",
    )
    options += ("--chat-template={% for m in messages %}{{ m.content }}{% endfor %}",)
    command, environment = [sys.executable, "-m", "benchmarks.soak", *options], child_environment()
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_a_server_comes_through_a_flood_of_mixed_requests(model):
    report = soak(model, "--requests=600", "--max-num-seqs=8", "--rounds=0")
    served = "plain: 200", "grammar: 200", "slow reader: 200"
    for outcome in (*served, "bad: 400", "early abort: hung up", "late abort: hung up"):
        assert int(re.search(rf"(\d+) {outcome}", report)[1]) > 10


@pytest.mark.slow
def test_a_server_comes_through_the_stress_cases(model):
    report = soak(model, "--requests=0", "--only=^(?!many_large_bodies)")  # it sends a gigabyte
    assert report.count("/live") == 13
    assert int(re.search(r"(\d+) requests beside the stress cases", report)[1]) > 10
