"""What scripts get from vLLM's `benchmarks.datasets`."""

import json

import pytest
from transformers import AutoTokenizer

from paceline import EngineArgs
from paceline.benchmarks.datasets import add_dataset_parser, get_samples
from paceline.tokenizers import cached_tokenizer_from_config
from paceline.utils.argparse_utils import FlexibleArgumentParser


@pytest.fixture(scope="module", params=["paceline", "transformers"])
def tokenizer(request, smollm):
    if request.param == "paceline":
        return cached_tokenizer_from_config(EngineArgs(smollm))
    return AutoTokenizer.from_pretrained(smollm)


def samples(tokenizer, line):
    parser = FlexibleArgumentParser()
    add_dataset_parser(parser)
    parser.add_argument("--output-len", type=int, default=999)  # the script's own
    return get_samples(parser.parse_args(line.split()), tokenizer)


def test_random_prompts_follow_the_seed_and_the_lengths(tokenizer):
    line = "--num-prompts 3 --random-input-len 50 --random-output-len 7"
    drawn = samples(tokenizer, line)
    assert drawn == samples(tokenizer, line) != samples(tokenizer, f"{line} --seed 1")
    assert [sample.expected_output_len for sample in drawn] == [7] * 3
    for sample in drawn:
        assert 45 <= len(tokenizer.encode(sample.prompt)) == sample.prompt_len <= 55


def test_prompts_come_from_files(tokenizer, tmp_path):
    path, text = tmp_path / "data", "Name the capital of France."
    line = f"--num-prompts 1 --dataset-path {path}"
    path.write_text(json.dumps([{"conversations": [{"value": text}] * 2}]))
    [sample] = samples(tokenizer, line)
    assert (sample.prompt, sample.prompt_len, sample.expected_output_len) == (text, 6, 6)
    path.write_text(json.dumps({"prompt": text}))
    [sample] = samples(tokenizer, f"{line} --dataset-name custom")
    assert sample.prompt.endswith(f"user\n{text}<|im_end|>\n<|im_start|>assistant\n")
    [sample] = samples(tokenizer, f"{line} --dataset-name custom --enable-multimodal-chat")
    assert sample.prompt == [{"role": "user", "content": text}]
