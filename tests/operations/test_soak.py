"""A short, seeded run of benchmarks/soak.py."""

import re
import subprocess
import sys
from pathlib import Path

from paceline.children import child_environment

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "soak.py"


def test_a_server_comes_through_a_flood_of_mixed_requests(model):
    options = [f"--model={model}", "--requests=600", "--max-num-seqs=8", "--cpu-threads=1"]
    options += ["--chat-template={% for m in messages %}{{ m.content }}{% endfor %}"]
    done = subprocess.run(
        [sys.executable, SCRIPT, *options], capture_output=True, text=True, env=child_environment()
    )
    assert done.returncode == 0, done.stdout + done.stderr
    served = "plain: 200", "grammar: 200", "slow reader: 200"
    for outcome in (*served, "bad: 400", "early abort: hung up", "late abort: hung up"):
        assert int(re.search(rf"(\d+) {outcome}", done.stdout)[1]) > 10
