"""Counts vLLM's offline examples that run with only the name and the model changed.

python -m scripts.count_examples VLLM_SOURCE_FOLDER [PART_OF_A_NAME ...]

An offline example is one that makes an LLM or an engine. It counts unless it is in LEFT_OUT, which
is for vLLM 0.36. All but one run on tiny models with random weights. Each has a network namespace
with only loopback, and passes if its status is 0. This needs the development dependencies, Linux's
`unshare` and SmolLM2-135M.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from fnmatch import fnmatch
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from safetensors.torch import save_file
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
)

from tests.support.models import SMOLLM

LEFT_OUT = {
    "an outside service": (
        "disaggregated/flexkv_connector/* disaggregated/lmcache/* features/lora/* "
        "generate/multimodal/* generate/qwen_1m_* pooling/classify/*_lora_* pooling/*/vision_* "
        "pooling/*/jina_embeddings_v4_*"
    ),
    "several GPUs": "features/data_parallel/* features/torchrun/* rl/rlhf_* rl/routed_* rl/skip_*",
    "a kind of model that paceline lacks": (
        "*/mlpspeculator_* pooling/plugin/* pooling/reward/token_* pooling/token_classify/* "
        "*/jina_reranker_v3_*"
    ),
    "a model that calls tools well": "tool_calling/*",
    "a client, as it is a server": "applications/*",
}
# For each example whose model is not the tiny causal one.
KINDS = {
    "*/pause_resume_*": "real",  # a tiny model would finish before the script could pause it
    "*/classify.py": "classifier",
    "*/sequence_reward_*": "classifier",
    "*/score.py": "cross-encoder",
    "*/embed.py": "encoder",
    "pooling/*embed/*": "encoder",
}
# For those that take their model, or that need a path, from the command line.
ARGUMENTS = {
    "*/llm_engine_example.py": "--model {model}",
    "*/reset_kv_*": "--model {model}",
    "*/load_sharded_*": "--model saved",
    "*/save_sharded_*": "--model {model} --output saved",
    "*/spec_decode_*": "--eagle-dir {model}-eagle",
    "*/tensorize_*": "--model {model} serialize --serialized-directory saved",
    "*/using_template_*": "--model Qwen/Qwen3-Reranker-0.6B",  # it goes by the name: see `run`
}
# For the second half of an example: the script beside it that must run first.
FIRST_HALVES = {
    "*/decode_example.py": "prefill_example.py",
    "*/load_sharded_*": "save_sharded_state_offline.py",
}
_MAKES_ENGINE = re.compile(r"\b(LLM|LLMEngine|AsyncLLM|AsyncLLMEngine)(\(|\.from_)|\bLLM\)")
_HUB_NAME = re.compile(r'"\w[\w-]+/[\w.-]+"')
_VLLM = re.compile(r"\b(from|import) vllm\b")


def write_models(folder: Path) -> None:
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM, model_max_length=512)
    sizes = {"vocab_size": len(tokenizer), "hidden_size": 64, "intermediate_size": 64}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 1}
    decoder = sizes | {"num_key_value_heads": 1, "head_dim": 64, "tie_word_embeddings": True}
    for name, family, kind, fields in (
        ("causal", "qwen3", AutoModelForCausalLM, decoder),
        ("classifier", "qwen3", AutoModelForSequenceClassification, decoder),
        ("cross-encoder", "bert", AutoModelForSequenceClassification, sizes | {"num_labels": 1}),
        ("encoder", "bert", AutoModel, sizes | {"is_matryoshka": True}),
    ):
        kind.from_config(AutoConfig.for_model(family, **fields)).save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)
    real = snapshot_download(SMOLLM, allow_patterns=["*.json", "*.safetensors"])
    (folder / "real").symlink_to(real)
    # An EAGLE head for the causal model: a Llama's layer, after a matrix that joins its two inputs.
    head = AutoModel.from_config(AutoConfig.for_model("llama", **decoder))
    head.config.save_pretrained(folder / "causal-eagle")
    tensors = head.layers.state_dict(prefix="layers.") | {"fc.weight": torch.randn(64, 128) / 50}
    save_file(tensors, folder / "causal-eagle" / "model.safetensors")


def lookup(table: dict[str, str], name: str, default: str) -> str:
    return next((value for pattern, value in table.items() if fnmatch(name, pattern)), default)


def run(script: Path, name: str, models: Path) -> str | None:
    """None if it passes, and otherwise the last line of its errors."""
    model = models / lookup(KINDS, name, "causal")
    arguments = lookup(ARGUMENTS, name, "").format(model=model).split()
    source = _VLLM.sub(r"\1 paceline", script.read_text())
    if arguments and _HUB_NAME.fullmatch(f'"{arguments[-1]}"'):
        (link := script.parent / arguments[-1]).parent.mkdir()
        link.symlink_to(model)  # a folder of that name stands for the hub's model
    else:
        source = _HUB_NAME.sub(f'"{model}"', source)
    script.write_text(source)
    isolated = ["unshare", "-rn", "sh", "-c", 'ip link set lo up; exec "$@"', "sh"]
    done = subprocess.run(
        [*isolated, "timeout", "300", sys.executable, script.name, *arguments],
        cwd=script.parent,
        env=os.environ | {"HF_HUB_OFFLINE": "1"},
        capture_output=True,
        text=True,
        check=False,
    )
    last_line = done.stderr.strip().rpartition("\n")[2]
    return f"{last_line:.150} (status {done.returncode})" if done.returncode else None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("source", type=Path, help="vLLM's unpacked source package.")
    parser.add_argument("only", nargs="*", default=[""], help="Parts of the examples' names.")
    args = parser.parse_args()
    needs = {glob: need for need, globs in LEFT_OUT.items() for glob in globs.split()}
    passed = []
    problems: dict[str, str | None] = {}  # of the scripts that have run, each of them once
    with tempfile.TemporaryDirectory() as scratch:
        examples = shutil.copytree(args.source / "examples", Path(scratch, "examples"))
        write_models(Path(scratch))
        for script in sorted(examples.rglob("*.py")):
            name = str(script.relative_to(examples))
            if _MAKES_ENGINE.search(script.read_text()) and any(part in name for part in args.only):
                if need := lookup(needs, name, ""):
                    print(f"left out  {name}: it needs {need}")
                    continue
                first = str(Path(name).with_name(lookup(FIRST_HALVES, name, script.name)))
                for half in (first, name):
                    if half not in problems:
                        problems[half] = run(examples / half, half, Path(scratch))
                problem = problems[first] or problems[name]
                print(
                    f"FAILS     {name}: {problem}" if problem else f"runs      {name}", flush=True
                )
                passed.append(problem is None)
    print(f"{sum(passed)} of {len(passed)} run.")


if __name__ == "__main__":
    main()
