"""Installs the last commit in each of the ways that a user might, and tries the result.

    python scripts/check_install.py [--torch torch==2.13.0]

The sdist, the wheel that is built from it and a git URL take turns in one new environment outside
the checkout, so that the dependencies are installed once. It needs git, `build` and Pillow.
"""

import argparse
import base64
import io
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
import tomllib
import urllib.request
import venv
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from PIL import Image

CHECKOUT = Path(__file__).resolve().parents[1]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
IMAGE_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
PROMPT, ANSWER = "The capital of France is", "Paris"
MAX_DEPENDENCIES = 19
PATIENCE_S = 600


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--torch", default="torch", help="The requirement to install torch by.")
    torch = parser.parse_args().torch
    with tempfile.TemporaryDirectory(prefix="paceline-install-") as folder:
        user = NewUser(Path(folder))
        clone, dist = user.folder / "clone", user.folder / "dist"
        user.run("git", "clone", "--quiet", CHECKOUT, clone)
        project = tomllib.loads((clone / "pyproject.toml").read_text())["project"]
        count = len(project["dependencies"])
        require(count <= MAX_DEPENDENCIES, f"There are {count} required dependencies.")
        tracked = user.run("git", "-C", clone / "src", "ls-files", "paceline").splitlines()
        files = [name for name in tracked if "/." not in name]  # all but tools' settings

        user.run(sys.executable, "-m", "build", "--outdir", dist, clone)  # the sdist, then from it
        [sdist], [wheel] = dist.glob("*.tar.gz"), dist.glob("*.whl")
        user.pip("install", torch)  # alone, so that nothing pulls in another build of it
        # The first has no extra, since what an extra installs stays.
        url = f"git+file://localhost{clone}"  # beside a name, an older pip needs a host
        for source in (sdist, f"{wheel}[images]", f"paceline[images] @ {url}"):
            started = time.monotonic()
            user.pip("install", torch, source)
            missing = [name for name in files if not (user.packages / name).is_file()]
            require(not missing, f"{source} does not install {missing}.")
            try_generate(user)
            try_serve(user)
            if source is not sdist:
                try_image(user)
            user.pip("uninstall", "--yes", "paceline")
            require(not any(user.packages.glob("paceline*")), "Uninstalling leaves files behind.")
            print(f"{source} works ({time.monotonic() - started:.0f} s).", flush=True)


class NewUser:
    """Has an empty environment, and nothing that leads to the checkout."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        venv.create(folder / "venv", with_pip=True)
        [self.packages] = (folder / "venv" / "lib").glob("python*/site-packages")
        self._bin = folder / "venv" / "bin"
        ours = ("PYTHON", "PACELINE_", "VLLM_")
        self._variables = {k: v for k, v in os.environ.items() if not k.startswith(ours)}

    def run(self, *command: object) -> str:
        result = subprocess.run(
            list(map(str, command)),
            cwd=self.folder,
            env=self._variables,
            capture_output=True,
            text=True,
        )
        require(result.returncode == 0, f"{command} failed:\n{result.stdout}{result.stderr}")
        return result.stdout

    def pip(self, *words: object) -> None:
        compiling = ["--no-compile"] if words[0] == "install" else []  # most is never imported
        self.run(self._bin / "pip", *words, *compiling)

    def start_paceline(self, log: Path, *words: str) -> subprocess.Popen[str]:
        """With no compiler and no cached kernels, so that only the package's own can serve."""
        bare = {"CC": "no-compiler", "XDG_CACHE_HOME": str(self.folder / "cache")}
        cache = self._variables.get("XDG_CACHE_HOME") or Path.home() / ".cache"
        models = {"HF_HOME": f"{cache}/huggingface"}
        with log.open("w") as file:
            return subprocess.Popen(
                [self._bin / "paceline", *words],
                cwd=self.folder,
                env=models | self._variables | bare,
                stdout=subprocess.PIPE,
                stderr=file,
                text=True,
            )


def try_generate(user: NewUser) -> None:
    log = user.folder / "generate.log"
    flags = ["--temperature=0", "--max-tokens=2"]
    with user.start_paceline(log, "generate", MODEL, PROMPT, *flags) as process:
        try:
            text, _ = process.communicate(timeout=PATIENCE_S)
        finally:
            process.kill()
    require(process.returncode == 0 and ANSWER in text, f"It wrote {text!r}.\n{log.read_text()}")
    require_no_complaint(log)


def try_serve(user: NewUser) -> None:
    with serving(user, MODEL) as url:
        request = {"prompt": PROMPT, "temperature": 0, "max_tokens": 2}
        require(ANSWER in fetch(f"{url}/v1/completions", request), "A wrong completion.")
        require("page/main.js" in fetch(f"{url}/"), "The page is not served.")


def try_image(user: NewUser) -> None:
    Image.new("RGB", (64, 64), "red").save(file := io.BytesIO(), "PNG")
    address = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    content = [
        {"type": "image_url", "image_url": {"url": address}},
        {"type": "text", "text": "What is the color of this image?"},
    ]
    request = {"messages": [{"role": "user", "content": content}], "temperature": 0}
    with serving(user, IMAGE_MODEL, '--mm-processor-kwargs={"do_image_splitting": false}') as url:
        reply = json.loads(fetch(f"{url}/v1/chat/completions", request | {"max_tokens": 16}))
    text = reply["choices"][0]["message"]["content"]
    require(re.search(r"\bred\b", text, re.I) is not None, f"It saw {text!r}.")


@contextmanager
def serving(user: NewUser, *words: str) -> Iterator[str]:
    """Gives the server's address, and then checks that it ends cleanly."""
    log = user.folder / "serve.log"
    with user.start_paceline(log, "serve", *words, "--port=0") as process:
        try:
            deadline = time.monotonic() + PATIENCE_S
            while not (ready := re.search(r"Serving .* at (\S+)", log.read_text())):
                require(process.poll() is None and time.monotonic() < deadline, log.read_text())
                time.sleep(0.1)
            yield ready[1]
            process.send_signal(signal.SIGINT)
            require(process.wait(PATIENCE_S) == 0, f"Ctrl-C failed.\n{log.read_text()}")
        finally:
            process.kill()
    tuned = re.search(r"Platform +(?!reference)\w+:", log.read_text())
    require(tuned is not None, f"It is not on the tuned path.\n{log.read_text()}")
    require_no_complaint(log)


def fetch(url: str, body: object = None) -> str:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(url, json.dumps(body).encode() if body else None, PATIENCE_S) as reply:
        return str(reply.read().decode())


def require_no_complaint(log: Path) -> None:
    """Falling back to plain PyTorch is a warning."""
    complaint = re.search(r"(WARNING|ERROR) paceline|Traceback", log.read_text())
    require(complaint is None, log.read_text())


def require(condition: bool, problem: str) -> None:
    if not condition:
        sys.exit(f"check_install: {problem}")


if __name__ == "__main__":
    main()
