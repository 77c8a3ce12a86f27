"""A trainer's side of the tests: new weights, and the ways to send them."""

import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import torch
from safetensors.torch import load_file, save_file

from paceline import LLM, SamplingParams
from paceline.transfer import trainer
from paceline.v1.sample.logits_processor import AdapterLogitsProcessor

OPTIONS = {"skip_tokenizer_init": True, "max_model_len": 64, "num_gpu_blocks_override": 16}
OPTIONS |= {"dtype": "bfloat16"}  # or else a trainer's options would change it
PROMPT = {"prompt_token_ids": list(range(5, 40))}
PARAMS = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True, logprobs=3)


def tensors_of(folder):
    return load_file(f"{folder}/model.safetensors")


def trained(tensors, seed=1):
    generator = torch.Generator().manual_seed(seed)
    return {
        name: (one.detach() * (0.5 + torch.rand(one.shape, generator=generator))).to(one.dtype)
        for name, one in sorted(tensors.items())
    }


def saved_with(folder, target, tensors):
    """A copy of the checkpoint that has these tensors in place of its own."""
    shutil.copytree(folder, target)
    save_file(tensors_of(folder) | tensors, target / "model.safetensors")
    return target


def start(folder, **options):
    return LLM(str(folder), **{"platform": "cpu", **OPTIONS, **options})


def scores(llm, **options):
    [result] = llm.generate(PROMPT, PARAMS, use_tqdm=False, **options)
    return [{token: e.logprob for token, e in one.items()} for one in result.outputs[0].logprobs]


def scores_of(folder, **options):
    with start(folder, **options) as llm:
        return scores(llm)


def model_of(llm):
    return llm.llm_engine.model_executor.driver_worker.model_runner.model


def load_singly(llm, tensors):
    """As under ZeRO-3, each tensor's memory is gone once the call has returned."""
    for name, tensor in tensors.items():
        lent = tensor.detach().clone()
        assert model_of(llm).load_weights([(name, lent)]) == {name}
        lent.zero_()


class Extension:
    """A worker extension, as trainers write them."""

    def load_file(self, path, names=None):
        tensors = load_file(path, device=str(self.device))
        self.model_runner.model.load_weights((name, tensors[name]) for name in names or tensors)
        return [self.rank, str(self.device), str(self.model_config.dtype)]


class Brake(AdapterLogitsProcessor):
    """Slows a request's steps while a file exists, so that a test can act in its midst."""

    def is_argmax_invariant(self):
        return False

    def new_req_logits_processor(self, params):
        def brake(output, logits):
            time.sleep(0.01 * os.path.exists(params.extra_args["brake"]))
            return logits

        return brake if params.extra_args else None


class Trainer:
    """Broadcasts to an engine. `call(name, **body)` is one of its routes, or its methods."""

    def __init__(self, call, num_workers, packed=True, chunk_bytes=100_000):
        self.call, self._packed, self._chunk_bytes = call, packed, chunk_bytes
        info = {
            "master_address": trainer.get_ip(),
            "master_port": trainer.get_open_port(),
            "rank_offset": 1,
            "world_size": 1 + num_workers,
            "packed": packed,
            "packed_buffer_size_bytes": chunk_bytes,
        }
        with ThreadPoolExecutor(1) as pool:
            joined = pool.submit(trainer.trainer_init, info)
            call("init_weight_transfer_engine", init_info=info)
        self.group = joined.result()

    def send(self, tensors, items=None):
        """`items` are what is really broadcast."""
        with ThreadPoolExecutor(1) as pool:
            sent = pool.submit(self._broadcast, items or tensors.items())
            self.call("update_weights", update_info=trainer.describe(tensors.items()))
        sent.result()

    def update(self, tensors, version=None):
        self.call("start_weight_update")
        self.send(tensors)
        self.call("finish_weight_update", weight_version=version)

    def _broadcast(self, items):
        if self._packed:
            size = self._chunk_bytes
            trainer.packed_nccl_broadcast_producer(items, self.group, buffer_size_bytes=size)
        else:
            for _, tensor in items:
                self.group.broadcast(tensor, src=0)


def methods_of(llm):
    def call(name, **body):
        method = getattr(llm, name)
        return method(**body) if name == "finish_weight_update" or not body else method(body)

    return call
