"""Counts the recipes in vLLM's source whose `serve` command paceline accepts. No model is loaded.

python scripts/count_recipes.py VLLM_SOURCE_FOLDER

A recipe's command has its base arguments, those of its default variant, and those of each feature
that is not opt-in. It counts for a line that paceline runs if its name matches one in LINES.
"""

import argparse
import io
import logging
import re
from contextlib import redirect_stderr
from pathlib import Path
from typing import Any

import yaml

from paceline.cli import Invocation
from paceline.cli.flags import parse_with_engine
from paceline.exceptions import PacelineError
from paceline.requests.constraints import configured_markers
from paceline.server.args import ServerArgs

# The families in docs/models.md, by the names of their recipes, which do not state a model_type.
LINES = (
    r"Google/(gemma-4|translategemma)-.*",
    r"LiquidAI/LFM2\.5-(?!VL).*",
    r"MiniMaxAI/MiniMax-M2.*",
    r"Qwen/(?!Qwen3-ASR).*",
    r"XiaomiMiMo/MiMo-V2-Flash",
    r"deepseek-ai/DeepSeek-(R1|V3.*|V4-Flash|V4-Pro)",
    r"ibm-granite/.*",
    r"inclusionAI/Ling-3\.\d-(flash|tiny)",
    r"meta-llama/Llama-3.*",
    r"meta-models/Muse-Glimmer.*",
    r"microsoft/Phi-4-(?!multimodal).*",
    r"mistralai/(Ministral-3|Mistral-Medium-3\.5|Mistral-Small-4).*",
    r"moonshotai/Kimi-(K2|Linear).*",
    r"nvidia/NVIDIA-Nemotron-(?!.*VL).*",
    r"openai/.*",
    r"poolside/Laguna.*",
    r"stepfun-ai/Step-3\..*",
    r"tencent/Hy3.*",
    r"zai-org/GLM-(4\.[567]|5.*)",
)


def command_of(recipe: dict[str, Any]) -> list[str]:
    words = [recipe["model"]["model_id"], *(recipe["model"].get("base_args") or ())]
    words += recipe["variants"].get("default", {}).get("extra_args") or ()
    for name, feature in (recipe.get("features") or {}).items():
        if name not in (recipe.get("opt_in_features") or ()):
            if modes := feature.get("modes"):
                feature = modes[feature.get("default_mode") or next(iter(modes))]
            words += feature.get("args") or ()
    return list(map(str, words))


def refusal(words: list[str]) -> str | None:
    with redirect_stderr(io.StringIO()) as complaint:
        try:
            configured_markers(parse_with_engine(Invocation("serve", "", words), ServerArgs)[1])
        except PacelineError as error:
            return str(error)
        except SystemExit:
            return complaint.getvalue().strip()
    return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("source", type=Path, help="vLLM's unpacked source package.")
    folder = parser.parse_args().source / "recipes" / "models"
    if not (paths := sorted(folder.glob("*/*.yaml"))):
        parser.error(f"{folder} holds no recipes")
    logging.disable(logging.WARNING)
    problems = {
        f"{path.parent.name}/{path.stem}": refusal(command_of(yaml.safe_load(path.read_bytes())))
        for path in paths
    }
    ours = {name: why for name, why in problems.items() if re.fullmatch("|".join(LINES), name)}
    for name, why in ours.items():
        if why:
            print(f"{name}: {why}")
    for title, some in ("Lines that paceline runs", ours), ("All recipes", problems):
        print(f"{title}: {list(some.values()).count(None)} of {len(some)} parse.")


if __name__ == "__main__":
    main()
