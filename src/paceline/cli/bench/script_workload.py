"""The benchmarks' data sets for a script, under the names of vLLM's `benchmarks.datasets`."""

import argparse
from dataclasses import dataclass, fields
from typing import Any

from paceline.cli.bench.workload import Workload
from paceline.config.flag_values import argparse_settings

# A script often has --input-len and --output-len of its own, so only these set the lengths.
_LENGTH_FLAGS = {"input_len": "random_input_len", "output_len": "dataset_output_len"}


@dataclass
class SampleRequest:
    prompt: str | list[dict[str, str]]
    prompt_len: int
    expected_output_len: int = 0
    multi_modal_data: None = None


def add_dataset_parser(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--seed", type=int, default=0, help="Seeds the choice of prompts.")
    parser.add_argument("--trust-remote-code", action="store_true", help="For the script to read.")
    parser.add_argument(
        "--enable-multimodal-chat", action="store_true", help="Give each prompt as a conversation."
    )
    for option in fields(Workload):
        parser.add_argument(
            *option.metadata["also"] or [f"--{option.name.replace('_', '-')}"],
            dest=_LENGTH_FLAGS.get(option.name, option.name),
            default=option.default,
            help=option.metadata["help"],
            **argparse_settings(option.type, checked_later=False),
        )


def get_samples(args: argparse.Namespace, tokenizer: Any) -> list[SampleRequest]:
    """The tokenizer is paceline's or transformers'.

    Prompts are text, so the length of a random one is only near the one that was asked for.
    """
    options = {f.name: getattr(args, _LENGTH_FLAGS.get(f.name, f.name)) for f in fields(Workload)}
    options["skip_chat_template"] |= args.enable_multimodal_chat  # the engine will apply it
    samples = []
    for work in Workload(**options).draw(tokenizer, len(tokenizer), args.seed):
        text = work.text
        if text is None:  # random tokens spell a text that has more of them, so it is cut
            token_ids = tokenizer.encode(tokenizer.decode(work.token_ids), add_special_tokens=False)
            text = tokenizer.decode(token_ids[: len(work.token_ids)])
        prompt = [{"role": "user", "content": text}] if args.enable_multimodal_chat else text
        length = len(tokenizer.encode(text, add_special_tokens=False))
        samples.append(SampleRequest(prompt, length, work.output_len))
    return samples
