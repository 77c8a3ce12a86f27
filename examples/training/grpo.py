"""Teaches a small model to answer in short words with TRL's GRPO. It runs on a CPU.

    paceline run examples/training/grpo.py                  # the engine in this process

    paceline serve HuggingFaceTB/SmolLM2-135M-Instruct \\
        --enable-dev-routes --weight-transfer-config '{"backend": "nccl"}'
    paceline run examples/training/grpo.py --server http://127.0.0.1:8000

Nothing here names paceline: `paceline run` puts it where TRL imports vllm.
"""

import argparse
import tempfile

import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

TOPICS = ["the sea", "a cat", "winter", "bread", "trains", "the moon", "music", "rain"]


def short_words(completions, **_):
    return [-len(text) / max(len(text.split()), 1) for text in completions]


def train(args, folder):
    config = GRPOConfig(
        output_dir=folder,
        use_vllm=True,
        vllm_mode="server" if args.server else "colocate",
        vllm_server_base_url=args.server,
        vllm_group_port=args.group_port,
        vllm_enable_sleep_mode=not args.server,
        vllm_max_model_length=64,
        max_steps=args.steps,
        learning_rate=2e-5,
        lr_scheduler_type="constant",
        per_device_train_batch_size=4,
        num_generations=4,
        max_completion_length=args.tokens,
        use_cpu=not torch.cuda.is_available(),
        bf16=False,
        gradient_checkpointing=False,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    prompts = Dataset.from_dict({"prompt": [f"A line about {topic}:" for topic in TOPICS]})
    trainer = GRPOTrainer(args.model, short_words, config, prompts)
    trainer.train()
    for log in trainer.state.log_history[:-1]:
        gap = log["sampling/sampling_logp_difference/max"]
        print(f"Step {log['step']}: reward {log['reward']:.2f}, largest logprob gap {gap:.5f}")
    return trainer


def parse(words=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--server", help="Its URL. Default: an engine in this process.")
    parser.add_argument("--group-port", type=int, default=51216, help="Where its workers meet us.")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=16, help="In each sample.")
    return parser.parse_args(words)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        train(parse(), folder)
