import re
import runpy
from pathlib import Path

from tests.server.launch import run

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs" / "options.md").read_text()


def test_the_page_is_current():
    render = runpy.run_path(str(ROOT / "scripts" / "write_options.py"))["render"]
    assert render() == PAGE, "Run `python scripts/write_options.py`."


def test_the_page_has_each_flag_that_help_lists():
    sections = dict(part.split("\n", 1) for part in PAGE.split("\n## ")[1:])
    commands = re.findall(r"^  (\w[\w -]*?)  +[A-Z]", run("--help").stdout, re.M)
    assert "bench serve" in commands
    for command in commands:
        text = sections[command]
        text += "".join(sections[name.title()] for name in re.findall(r"\(#(\w+)\)", text))
        documented = set(re.findall(r"^\| `(--[\w-]+)", text, re.M))
        listed = re.findall(r"^  (--[\w-]+)", run(*command.split(), "--help").stdout, re.M)
        assert documented == set(listed) - {"--config"}, command
