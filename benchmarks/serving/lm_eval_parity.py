"""Checks that lm-evaluation-harness scores a task the same through paceline and transformers.

The harness's `local-completions` model calls `paceline serve`, and its `hf` model runs
transformers in float32. The task is made here, so nothing is downloaded but the model. Install
`lm-eval[api]`, `transformers` and `accelerate` in an environment of their own, and name its
command with --lm-eval. Exits with 1 if a log-likelihood differs by more than the tolerance.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.http_server import MODEL, serving

TOLERANCE = 0.02
CAPITALS = {
    "France": "Paris",
    "Japan": "Tokyo",
    "Kenya": "Nairobi",
    "Iceland": "Reykjavík",
    "Brazil": "Brasília",
    "Argentina": "Buenos Aires",
    "Malaysia": "Kuala Lumpur",
    "Ethiopia": "Addis Ababa",
    "Burkina Faso": "Ouagadougou",
    "Mongolia": "Ulaanbaatar",
    "Canada": "Ottawa",
    "Egypt": "Cairo",
}


def write_task(folder: Path) -> None:
    cities = list(CAPITALS.values())
    questions = []
    for index, (country, capital) in enumerate(CAPITALS.items()):
        choices = sorted((cities * 2)[index : index + 4])
        questions.append({"country": country, "choices": choices, "answer": choices.index(capital)})
    (folder / "questions.jsonl").write_text("\n".join(map(json.dumps, questions)))
    task = {
        "task": "capitals",
        "dataset_path": "json",
        "dataset_kwargs": {
            "data_files": {"test": str(folder / "questions.jsonl")},
            "cache_dir": str(folder / "cache"),
        },
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "The capital of {{country}} is",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}],
    }
    (folder / "capitals.yaml").write_text(json.dumps(task))  # JSON is YAML


def score(lm_eval: list[str], folder: Path, backend: str, settings: str) -> list[tuple[float, str]]:
    """For each choice, its log-likelihood and whether greedy decoding would write it."""
    output = folder / backend
    command = [*lm_eval, "--model", backend, "--model_args", settings, "--tasks", "capitals"]
    command += ["--include_path", str(folder), "--batch_size", "8", "--device", "cpu"]
    command += ["--log_samples", "--output_path", str(output)]
    subprocess.run(command, check=True, env=os.environ | {"HF_DATASETS_OFFLINE": "1"})
    (path,) = output.rglob("samples_*.jsonl")
    samples = sorted(map(json.loads, path.read_text().splitlines()), key=lambda s: s["doc_id"])
    return [(float(value), greedy) for s in samples for value, greedy in s["filtered_resps"]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--lm-eval", default="lm_eval", help="the harness's command")
    parser.add_argument(
        "--in-process",
        action="store_true",
        help="use the harness's vllm model; it must be installed beside paceline",
    )
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_task(folder)
        pretrained = f"pretrained={options.model},dtype=float32"
        if options.in_process:
            lm_eval = [sys.executable, "-m", "lm_eval"]
            redirected = [sys.executable, "-m", "paceline", "run", *lm_eval[1:]]
            ours = score(redirected, folder, "vllm", pretrained)
        else:
            lm_eval = [options.lm_eval]
            with serving(options.model) as url:
                settings = f"model={options.model},base_url={url}/v1/completions"
                ours = score(lm_eval, folder, "local-completions", settings)
        theirs = score(lm_eval, folder, "hf", pretrained)
    pairs = list(zip(ours, theirs, strict=True))
    worst = max(abs(a[0] - b[0]) for a, b in pairs)
    disagreements = sum(a[1] != b[1] for a, b in pairs)
    print(f"{len(pairs)} log-likelihoods: the largest difference is {worst:.5f}.")
    print(f"{disagreements} differ on whether the choice is the greedy text.")
    sys.exit(worst > TOLERANCE or disagreements > 0)


if __name__ == "__main__":
    main()
