"""llama.cpp's side of `runner.py`, through the C interface that llama-cpp-python exposes."""

import ctypes
import hashlib
import json
import operator
import os
import time
from itertools import takewhile
from pathlib import Path

import gguf
import llama_cpp as llama
import numpy as np

# The nearest file type to each of paceline's `quantization` values. llama.cpp's own names work too.
_FILE_TYPES = {None: "f16", "int8": "q8_0", "fp8": "q8_0", "int4": "q4_k_m"}
_STEP_TOKENS = 2048


class LlamaRunner:
    def __init__(self, model, quantization=None, cpu_threads=None, **_options_of_other_engines):
        llama.llama_backend_init()
        if Path(model).is_file():
            self.file_type, self.path = "the same file", Path(model)
        else:
            self.file_type = _FILE_TYPES.get(quantization, quantization).upper()
            self.path = _convert(Path(model), self.file_type.lower())
        params = llama.llama_model_default_params()
        self.model = llama.llama_model_load_from_file(bytes(self.path), params)
        if not self.model:
            raise RuntimeError(f"llama.cpp could not load {self.path}.")
        self.threads = cpu_threads or len(os.sched_getaffinity(0))
        self.contexts, self.size = [], None

    def describe(self):
        return {"version": f"{llama.__version__}, {self.file_type}", "file": llama.__file__}

    def generate(self, prompts, output_lengths, settings, longest):
        """Runs the batch with flash attention and without, and returns the quicker run."""
        if extra := settings.keys() - {"temperature"}:
            raise NotImplementedError(f"not timed with {', '.join(sorted(extra))}")
        if self.size != (size := (len(prompts), longest)):
            for context in self.contexts:
                context.close()
            self.contexts = [_Context(self.model, *size, self.threads, on) for on in (False, True)]
            self.size = size
        temperature = settings["temperature"]
        return min(each.generate(prompts, output_lengths, temperature) for each in self.contexts)

    def save_logits(self, texts, target):
        """Saves the logits after each token of the texts, and returns the weights' bytes."""
        logits = []
        for token_ids in texts:
            context = _Context(self.model, 1, len(token_ids), self.threads, False)
            context.decode([(0, at, token, True) for at, token in enumerate(token_ids)])
            logits.append(np.stack([context.logits(at) for at in range(len(token_ids))]))
            context.close()
        np.save(target, np.stack(logits))
        return llama.llama_model_size(self.model)


class _Context:
    """A slot for each request. As in llama.cpp's server, a slot reuses its last prompt's start."""

    def __init__(self, model, num_slots, length, threads, flash_attention):
        params = llama.llama_context_default_params()
        params.n_seq_max, params.n_ctx = num_slots, num_slots * -(-length // 256) * 256
        params.n_batch, params.flash_attn_type = _STEP_TOKENS, int(flash_attention)
        params.n_threads = params.n_threads_batch = threads
        self.handle = llama.llama_init_from_model(model, params)
        if not self.handle:
            raise RuntimeError(f"llama.cpp has no room for {num_slots} sequences of {length}.")
        self.batch = llama.llama_batch_init(_STEP_TOKENS, 0, 1)
        self.vocab_size = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))
        self.held = [[] for _ in range(num_slots)]  # the tokens in each slot's cache

    def generate(self, prompts, output_lengths, temperature):
        sampler = llama.llama_sampler_chain_init(llama.llama_sampler_chain_default_params())
        llama.llama_sampler_chain_add(sampler, llama.llama_sampler_init_temp(temperature))
        llama.llama_sampler_chain_add(sampler, llama.llama_sampler_init_dist(0))
        outputs, pending = [[] for _ in prompts], []
        for slot, prompt in enumerate(prompts):
            kept = sum(takewhile(bool, map(operator.eq, self.held[slot], prompt[:-1])))
            llama.llama_memory_seq_rm(llama.llama_get_memory(self.handle), slot, kept, -1)
            last = len(prompt) - 1
            pending += [(slot, at, prompt[at], at == last) for at in range(kept, len(prompt))]

        start = time.perf_counter()
        while pending:
            step, pending = pending[:_STEP_TOKENS], pending[_STEP_TOKENS:]
            self.decode(step)
            for index, (slot, position, _, draws) in enumerate(step):
                if not draws:
                    continue
                if temperature:
                    token = llama.llama_sampler_sample(sampler, self.handle, index)
                else:  # quicker than llama.cpp's greedy sampler
                    token = int(self.logits(index).argmax())
                outputs[slot].append(token)
                if len(outputs[slot]) < output_lengths[slot]:
                    pending.append((slot, position + 1, token, True))
        seconds = time.perf_counter() - start

        llama.llama_sampler_free(sampler)
        self.held = [prompt + output[:-1] for prompt, output in zip(prompts, outputs, strict=True)]
        return seconds, outputs

    def decode(self, entries):
        """An entry is a slot, a position, a token, and whether its logits are wanted."""
        batch = self.batch
        batch.n_tokens = len(entries)
        for i, (slot, position, token, wanted) in enumerate(entries):
            batch.token[i], batch.pos[i], batch.logits[i] = token, position, wanted
            batch.n_seq_id[i], batch.seq_id[i][0] = 1, slot
        if status := llama.llama_decode(self.handle, batch):
            raise RuntimeError(f"llama_decode returned {status}.")

    def logits(self, index):
        address = llama.llama_get_logits_ith(self.handle, index)
        return np.ctypeslib.as_array(address, (self.vocab_size,))

    def close(self):
        llama.llama_batch_free(self.batch)
        llama.llama_free(self.handle)


def _convert(folder, file_type):
    """The model as a GGUF file, which is kept in the user's cache folder for later runs."""
    config = json.loads((folder / "config.json").read_text())
    files = sorted(folder.glob("*.safetensors"))
    if config["model_type"] != "llama" or not files or "quantization_config" in config:
        raise SystemExit("The llama.cpp peer needs a Llama model with real, unquantized weights.")
    identity = config, [(path, path.stat().st_mtime_ns) for path in files]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "paceline", "gguf")
    cache /= hashlib.sha256(repr(identity).encode()).hexdigest()[:16]
    cache.mkdir(parents=True, exist_ok=True)
    whole, wanted, partial = (cache / f"{name}.gguf" for name in ("f16", file_type, os.getpid()))
    if not whole.exists():
        _write_f16(config, files, partial)
        partial.rename(whole)
    if not wanted.exists():
        params = llama.llama_model_quantize_default_params()
        params.ftype = gguf.LlamaFileType[f"MOSTLY_{file_type.upper()}"]
        if llama.llama_model_quantize(bytes(whole), bytes(partial), ctypes.byref(params)):
            raise RuntimeError(f"llama.cpp could not quantize the model to {file_type}.")
        partial.rename(wanted)
    return wanted


def _write_f16(config, files, target):
    """Without a tokenizer, since the workloads are token ids, and without rotary scaling."""
    import ml_dtypes  # noqa: F401  (gives NumPy the bfloat16 type)
    from safetensors.numpy import load_file

    num_layers, num_heads = config["num_hidden_layers"], config["num_attention_heads"]
    head_dim = config.get("head_dim") or config["hidden_size"] // num_heads
    rope = config.get("rope_parameters") or config
    writer = gguf.GGUFWriter(target, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(num_layers)
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_head_count(num_heads)
    writer.add_head_count_kv(config.get("num_key_value_heads", num_heads))
    for add in (writer.add_key_length, writer.add_value_length, writer.add_rope_dimension_count):
        add(head_dim)
    writer.add_rope_freq_base(float(rope.get("rope_theta", 10_000)))

    # transformers rotates a head's dimension i with i + head_dim / 2, and llama.cpp with i + 1.
    neighbours = np.arange(head_dim).reshape(2, -1).T.ravel()
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, num_layers)
    for path in files:
        for name, tensor in load_file(path).items():
            if ".q_proj." in name or ".k_proj." in name:
                heads = tensor.reshape(-1, head_dim, tensor.shape[-1])
                tensor = heads[:, neighbours].reshape(tensor.shape)
            stored = tensor.astype(np.float16 if tensor.ndim == 2 else np.float32)
            writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
