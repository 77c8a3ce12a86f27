"""Distils a small EAGLE-3 head for SmolLM2-135M on a CPU, and measures it on held-out prompts.

Usage: python -m benchmarks.speculation.distil_eagle3 FOLDER
The head is written to FOLDER/head. A stage whose result is in FOLDER is not run again.
"""

import argparse
import json
import random
import time
from pathlib import Path

import torch
from torch.nn import functional

from benchmarks.speculation.distil_head import Head, Muon
from benchmarks.speculation.distil_prompts import HELD_OUT, training_prompts
from paceline import LLM, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DRAFT_VOCABULARY = 6144
DEPTH = 2  # passes that training unrolls
BATCH = 8  # sequences


def chat(llm, prompts, params):
    return llm.chat([[{"role": "user", "content": p}] for p in prompts], params, use_tqdm=False)


def write_replies(path, count):
    """The target's own text is what a head will have to predict."""
    with LLM(MODEL, max_model_len=512, quantization="int8") as llm:
        results = chat(
            llm, training_prompts(count), SamplingParams(temperature=0.7, max_tokens=144)
        )
    path.write_text(json.dumps([(r.prompt_token_ids, r.outputs[0].token_ids) for r in results]))


@torch.no_grad()
def write_states(path, target, replies):
    """Batches of like length: token ids, which are replies, the three streams, the final state."""
    replies.sort(key=lambda pair: len(pair[0]) + len(pair[1]))
    count, batches = target.config.num_hidden_layers, []
    for first in range(0, len(replies), BATCH):
        pairs = replies[first : first + BATCH]
        ids, is_reply = (
            torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], batch_first=True)
            for rows in (
                [prompt + reply for prompt, reply in pairs],
                [[False] * len(prompt) + [True] * len(reply) for prompt, reply in pairs],
            )
        )
        states = target.model(ids, output_hidden_states=True, use_cache=False).hidden_states
        streams = torch.cat([states[layer] for layer in (2, count // 2, count - 3)], -1)
        batches.append((ids, is_reply, streams.bfloat16(), states[-1].bfloat16()))
    torch.save(batches, path)


def loss_of(head, batch, scales, embedding, output):
    """Position i has the streams at i and token i + 1, and learns the target's output at i + 1."""
    ids, is_reply, streams, final = batch
    counted = is_reply[:, 2:]
    wanted = final[:, 1:-1][counted].float()
    shares = (wanted @ output.T).softmax(-1)
    loss, hits = 0, []
    for depth, normed in enumerate(head(streams[:, :-2] / scales, embedding[ids[:, 1:-1]], DEPTH)):
        state = normed[counted]
        logits = state @ output.T
        # The state itself is a far richer lesson than a token, which matters with so little text.
        distance = functional.smooth_l1_loss(state, wanted)
        loss = loss + 0.6**depth * (functional.cross_entropy(logits, shares) + distance)
        hits.append((logits.argmax(-1) == shares.argmax(-1)).float().mean())
    return loss, torch.stack(hits)


def train(folder, target, batches, epochs):
    torch.manual_seed(0)
    head, embedding = Head(target.config), target.model.embed_tokens.weight.detach()
    head.norm.weight.data.copy_(target.model.norm.weight)
    counts = torch.cat([ids[is_reply] for ids, is_reply, *_ in batches]).bincount(
        minlength=len(embedding)
    )
    vocabulary = counts.argsort(descending=True, stable=True)[:DRAFT_VOCABULARY].sort().values
    output = embedding[vocabulary]  # the target's own rows, which stay as they are
    sample = torch.cat([streams[is_reply] for _, is_reply, streams, _ in batches[::8]])
    scales = sample.float().square().mean(0).sqrt()

    matrices, gains = ([p for p in head.parameters() if p.ndim == rank] for rank in (2, 1))
    optimizers = [
        Muon(matrices, {"lr": 2e-3, "weight_decay": 0.2}),
        torch.optim.AdamW(gains, 3e-3, weight_decay=0),
    ]
    steps = epochs * len(batches)
    schedules = [
        torch.optim.lr_scheduler.LambdaLR(o, lambda at: min((at + 1) / 20, 1 - at / steps))
        for o in optimizers
    ]
    for epoch in range(epochs):
        random.Random(epoch).shuffle(batches)
        agreement = torch.zeros(DEPTH)
        for batch in batches:
            loss, hits = loss_of(head, batch, scales, embedding, output)
            loss.backward()
            for optimizer, schedule in zip(optimizers, schedules, strict=True):
                optimizer.step()
                optimizer.zero_grad()
                schedule.step()
            agreement += hits / len(batches)
        print(f"Epoch {epoch + 1}: agreement by depth {agreement.numpy().round(3)}", flush=True)
    head.save(folder, scales, embedding, vocabulary)


def evaluate(folder, length):
    config = {"model": str(folder), "num_speculative_tokens": length, "adaptive": False}
    for temperature in (0, 0.7):
        params = SamplingParams(temperature=temperature, seed=0, max_tokens=128)
        with LLM(MODEL, max_model_len=512) as llm:
            plain = [r.outputs[0].token_ids for r in chat(llm, HELD_OUT, params)]
        with LLM(MODEL, max_model_len=512, speculative_config=config) as llm:
            drafted = [r.outputs[0].token_ids for r in chat(llm, HELD_OUT, params)]
            stats = llm.llm_engine.stats
        # Every step gives one token of its own, so this counts the steps without drafts too.
        tokens = sum(map(len, drafted))
        mean = tokens / (tokens - stats.num_accepted_tokens)
        print(
            f"Temperature {temperature}: {mean:.2f} tokens a step, over {tokens} tokens. "
            f"Same output as a plain run: {drafted == plain}."
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--prompts", type=int, default=800)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--draft-length", type=int, default=4)
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    replies, states, head = (options.folder / n for n in ("replies.json", "states.pt", "head"))
    if not (head / "config.json").exists():
        from transformers import AutoModelForCausalLM

        if not replies.exists():
            write_replies(replies, options.prompts)
        target = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
        if not states.exists():
            write_states(states, target, json.loads(replies.read_text()))
        train(head, target, torch.load(states), options.epochs)
        print(f"Trained with {time.process_time() / 60:.0f} minutes of processor time.", flush=True)
    evaluate(head, options.draft_length)


if __name__ == "__main__":
    main()
