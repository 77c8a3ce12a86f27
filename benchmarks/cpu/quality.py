"""The suite that measures what a format loses: KL divergence from float32."""

import contextlib
import functools
import tempfile
from pydoc_data.topics import topics
from unittest import mock

import numpy as np
import torch

from benchmarks.compare.engines import Contender, Engine
from paceline import LLM, SamplingParams
from paceline.platforms.cpu.packing import Packer
from paceline.v1.sample.logits_processor import AdapterLogitsProcessor

NUM_TEXTS, LENGTH = 16, 256


@functools.cache
def reference(folder):
    """The openings of long topics in Python's manual, and transformers' float32 logprobs."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    texts = [tokenizer(topics[name][: 16 * LENGTH]).input_ids[:LENGTH] for name in sorted(topics)]
    texts = [token_ids for token_ids in texts if len(token_ids) == LENGTH][::2][:NUM_TEXTS]
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        return texts, [model(torch.tensor([ids])).logits[0].log_softmax(-1) for ids in texts]


def our_logits(bench, texts):
    """Makes the engine write each text, and keeps the logits that it had at each token."""
    seen = [[] for _ in texts]

    class Follower(AdapterLogitsProcessor):
        def new_req_logits_processor(self, params):
            number = params.extra_args["text"]

            def follow(output, logits):
                seen[number].append(logits.clone())
                logits[texts[number][(len(output) + 1) % LENGTH]] = logits.max() + 1
                return logits

            return follow

    settings = {"temperature": 0, "max_tokens": LENGTH, "ignore_eos": True}
    params = [SamplingParams(extra_args={"text": n}, **settings) for n in range(len(texts))]
    with LLM(bench.folder, logits_processors=[Follower], **bench.options) as llm:
        prompts = [{"prompt_token_ids": token_ids[:1]} for token_ids in texts]
        results = llm.generate(prompts, params, use_tqdm=False)
    assert [list(r.outputs[0].token_ids[:-1]) for r in results] == [ids[1:] for ids in texts]
    return [torch.stack(rows[:LENGTH]) for rows in seen]


def mean_divergence(exact, logits):
    pairs = zip(exact, logits, strict=True)
    return np.mean([(p.exp() * (p - q.log_softmax(-1))).sum(-1).mean() for p, q in pairs])


@contextlib.contextmanager
def packed_sizes():
    """Gives a list that gains the bytes of each matrix which this process packs meanwhile."""
    sizes, pack = [], Packer.pack

    def noting(packer, *args, **options):
        before = len(packer.spans)
        packed = pack(packer, *args, **options)
        sizes.extend(size for _, size in packer.spans[before:])
        return packed

    with mock.patch.object(Packer, "pack", noting):
        yield sizes


def divergence(bench):
    torch.set_num_threads(1)  # its pool would fight the engine's at every token
    texts, exact = reference(bench.folder)
    with packed_sizes() as sizes:
        ours = mean_divergence(exact, our_logits(bench, texts))
    bench.report("KL from float32", f"{ours:.2g} nats, in {sum(sizes) / 1e6:.0f} MB")
    if not bench.args.llama_cpp:
        return
    contender = Contender("llama.cpp", "llama_cpp", bench.args.llama_cpp)
    options = {"model": str(bench.folder), **bench.options}
    with Engine(contender, options) as peer, tempfile.TemporaryDirectory() as folder:
        peer.wait_until_ready()
        size = peer.call("save_logits", texts, f"{folder}/logits.npy")
        theirs = mean_divergence(exact, torch.from_numpy(np.load(f"{folder}/logits.npy")))
    figures = f"{theirs:.2g} nats, in {size / 1e6:.0f} MB. Ours is {ours / theirs:.2f}x of that."
    bench.report(f"llama.cpp {peer.facts['version']}", figures)
