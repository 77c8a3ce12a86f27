"""Each script in examples/usage, run as a user runs it."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import paceline
from tests.server.launch import serving

FOLDER = Path(__file__).parents[2] / "examples" / "usage"
PRINTS = {
    "offline_batch.py": r"France is Paris.*Japan is Tokyo.*Madrid.*Shakespeare",
    "embeddings.py": r"^ *0\.\d+  The Nile",
    "streaming.py": r"Paris.*\[\d+ tokens in, \d+ out\]",
    "pydantic_output.py": r"^Person\(name='Maria.*', age=41, job='doctor'\)",
    "tool_loop.py": r"^get_weather\(.*Rome.*\) -> It is 19 degrees in Rome.*Answer: .*19",
    "langchain_client.py": r"Tokyo.*Place\(continent='\w+'\)",
}


@pytest.fixture(scope="module")
def server(smollm, tmp_path_factory):
    """As the scripts say to start it, but with a key."""
    flags = ["--tool-call-parser=hermes", "--api-key=s3cret"]
    with serving(tmp_path_factory.mktemp("examples"), smollm, *flags, key="s3cret") as server:
        yield server


@pytest.mark.parametrize("name", sorted(path.name for path in FOLDER.glob("*.py")))
def test_example(name, server, tmp_path):
    theirs = ("LANGCHAIN_", "LANGSMITH_", "OPENAI_")  # which could turn on tracing, or a proxy
    env = {key: value for key, value in os.environ.items() if not key.startswith(theirs)}
    env |= {"OPENAI_BASE_URL": f"{server.url}/v1", "OPENAI_API_KEY": server.key}
    env["PYTHONPATH"] = str(Path(paceline.__file__).parents[1])
    result = subprocess.run(
        [sys.executable, FOLDER / name], cwd=tmp_path, env=env, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert re.search(PRINTS[name], result.stdout, re.S), result.stdout
    assert name in (FOLDER / "README.md").read_text()
