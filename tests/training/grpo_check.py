"""For `paceline run`: the GRPO example, and a comparison with the engine after its last step."""

import json
import runpy
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

example = runpy.run_path(str(Path(__file__).parents[2] / "examples/training/grpo.py"))


@torch.no_grad()
def largest_gap(model, prompt, sample, logprobs):
    logits = model(torch.tensor([prompt + sample])).logits[0, len(prompt) - 1 : -1]
    theirs = logits.log_softmax(-1).gather(1, torch.tensor(sample)[:, None])
    return (theirs - torch.tensor(logprobs)).abs().max().item()


with tempfile.TemporaryDirectory() as folder:
    trainer = example["train"](args := example["parse"](), folder)
    trainer.vllm_generation.sync_weights()
    prompt = trainer.processing_class("A line about the sea:").input_ids
    _, [sample], [logprobs], *_ = trainer.vllm_generation.generate([prompt], None, 1)
    logs = trainer.state.log_history[:-1]
    gaps = [log["sampling/sampling_logp_difference/max"] for log in logs]
    gaps.append(largest_gap(trainer.model, prompt, sample, logprobs))
    original = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    untrained = largest_gap(original, prompt, sample, logprobs)
    print(json.dumps({"gaps": gaps, "untrained": untrained}))
