"""Every graph mode with every backend: the tokens of eager execution, from the graphs promised."""

import logging
from collections import defaultdict

import pytest
import torch

from paceline import LLM, SamplingParams
from paceline.config import CompilationConfig, CUDAGraphMode
from paceline.exceptions import ConfigError
from paceline.platforms import AttentionBackend, GraphSupport
from paceline.platforms.cpu import CpuPlatform
from paceline.platforms.pieces import Graph
from paceline.worker.graphs import GraphDispatcher
from tests.support.attention_libraries import LIBRARIES, install

NUM_PIECES = 3  # around the two layers' attention
PROMPTS = [[(11 * at + length) % 1000 for at in range(length)] for length in (41, 3, 18)]
# Sequences end one by one, so steps of three, two and one sequence all occur.
PARAMS = [SamplingParams(temperature=0, max_tokens=n, ignore_eos=True) for n in (7, 5, 9)]

# How decode steps and mixed steps run.
RUNS_AS = {
    "NONE": ("eager", "eager"),
    "PIECEWISE": ("pieces", "pieces"),
    "FULL": ("whole", "whole"),
    "FULL_DECODE_ONLY": ("whole", "eager"),
    "FULL_AND_PIECEWISE": ("whole", "pieces"),
}
# The modes that do not stay as they are, by the backend's support. None is an error.
BECOMES = {
    "ALWAYS": {},
    "UNIFORM_BATCH": {"FULL": "FULL_AND_PIECEWISE"},
    "UNIFORM_SINGLE_TOKEN_DECODE": {"FULL": "FULL_AND_PIECEWISE"},
    "NEVER": {"FULL": None, "FULL_DECODE_ONLY": "PIECEWISE", "FULL_AND_PIECEWISE": "PIECEWISE"},
}


def on_gpu(*target):
    return pytest.param(target, marks=pytest.mark.gpu, id="-".join(target))


TARGETS = [
    pytest.param(("cpu", "CPU_ATTN", "ALWAYS", "nothing"), id="CPU_ATTN"),
    pytest.param(("cpu", "UNIFORM", "UNIFORM_BATCH", "nothing"), id="UNIFORM"),
    pytest.param(("cpu", "SDPA_PREFILL", "UNIFORM_SINGLE_TOKEN_DECODE", "nothing"), id="PREFILL"),
    pytest.param(("cpu", "TORCH_SDPA", "NEVER", "nothing"), id="TORCH_SDPA"),
    on_gpu("cuda", "TRITON_ATTN", "ALWAYS", "nothing"),
    on_gpu("cuda", "FLASH_ATTN", "UNIFORM_BATCH", "FlashAttention 2"),
    on_gpu("cuda", "FLASH_ATTN", "ALWAYS", "FlashAttention 3"),
]


class Watch:
    """Notes what is replayed in each step."""

    def __init__(self, monkeypatch):
        self.ways, self.shapes, replays = defaultdict(set), set(), []
        dispatch, replay = GraphDispatcher.run, Graph.__call__

        def run(dispatcher, shape, is_uniform=False):
            replays.clear()
            result = dispatch(dispatcher, shape, is_uniform=is_uniform)
            kind = "decode" if not shape.num_prefills else "uniform" if is_uniform else "mixed"
            self.ways[kind].add(" and ".join(replays) or "eager")
            return result

        def call(graph):
            # A piece is a list of C calls, or a device's graph. Anything else runs in Python.
            names = [getattr(part, "func", part).__name__ for part in graph.parts]
            pieces = [name in ("submit", "replay") for name in names]
            forms = {(True,): "whole", (True, *(False, True) * (NUM_PIECES - 1)): "pieces"}
            replays.append(forms.get(tuple(pieces), str(names)))
            self.shapes.add(graph.step.args[0])
            return replay(graph)

        monkeypatch.setattr(GraphDispatcher, "run", run)
        monkeypatch.setattr(Graph, "__call__", call)


@pytest.fixture
def run(tiny_llama, monkeypatch):
    """Starts an engine, and returns its mode, its tokens, and what it replayed."""
    declared = AttentionBackend("UNIFORM", GraphSupport.UNIFORM_BATCH)  # the C kernels, held back
    backends = (*CpuPlatform.attention_backends, declared)
    monkeypatch.setattr(CpuPlatform, "attention_backends", backends)

    def run(platform="cpu", prompts=PROMPTS, **options):
        limits = {"max_model_len": 64, "max_num_seqs": 4, "max_num_batched_tokens": 28}
        options = {"dtype": "float16", "kv_cache_memory_bytes": 2**22, **limits, **options}
        with monkeypatch.context() as patch:
            watch = Watch(patch)
            with LLM(
                str(tiny_llama),
                platform=platform,
                skip_tokenizer_init=True,
                cpu_threads=1,
                **options,
            ) as llm:
                watch.ways.clear()  # of the warm-up
                requests = [{"prompt_token_ids": prompt} for prompt in prompts]
                results = llm.generate(requests, PARAMS, use_tqdm=False)
                mode = llm.llm_engine.info.cudagraph_mode
        return mode, [result.outputs[0].token_ids for result in results], watch

    return run


@pytest.mark.parametrize("target", TARGETS)
def test_each_mode_replays_its_graphs_and_gives_eager_tokens(run, monkeypatch, caplog, target):
    platform, backend, support, library = target
    if library == "FlashAttention 3" and torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("needs Hopper")
    install(monkeypatch, LIBRARIES[library])
    _, eager, watch = run(platform, attention_backend=backend, enforce_eager=True)
    assert list(map(len, eager)) == [7, 5, 9] and not watch.shapes
    assert eager == run("reference")[1]

    for asked in RUNS_AS:
        config = {"cudagraph_mode": asked, "cudagraph_capture_sizes": [1, 4, 16, 28]}
        expected = BECOMES[support].get(asked, asked)
        if expected is None:
            with pytest.raises(ConfigError, match=f"{backend} never allows. Choose PIECEWISE"):
                run(platform, attention_backend=backend, compilation_config=config)
            continue
        caplog.clear()
        mode, tokens, watch = run(platform, attention_backend=backend, compilation_config=config)
        decode, mixed = RUNS_AS[expected]
        assert (mode, watch.ways) == (expected, {"decode": {decode}, "mixed": {mixed}})
        assert tokens == eager, asked
        warnings = [r.message for r in caplog.records if r.levelno == logging.WARNING]
        reason = f"the graph support of attention_backend {backend} is {support}"
        said = f"cudagraph_mode {asked} becomes {expected}: {reason}."
        assert [text for text in warnings if "cudagraph" in text] == [said] * (asked != expected)


@pytest.mark.parametrize(
    ("platform", "backend", "expected"),
    [
        ("cpu", "auto", "FULL_DECODE_ONLY"),
        ("cpu", "TORCH_SDPA", "PIECEWISE"),
        ("reference", "auto", "NONE"),
        pytest.param("cuda", "auto", "FULL", marks=pytest.mark.gpu),
    ],
)
def test_the_default_mode_is_chosen_without_a_warning(run, caplog, platform, backend, expected):
    mode, _, watch = run(platform, attention_backend=backend)
    decode, mixed = RUNS_AS[expected]
    assert (mode, watch.ways) == (expected, {"decode": {decode}, "mixed": {mixed}})
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"optimization_level": 0}, "NONE"),
        ({"optimization_level": "1"}, "PIECEWISE"),
        ({"optimization_level": 3, "compilation_config": 3}, "FULL_DECODE_ONLY"),
        ({"optimization_level": 0, "compilation_config": '{"cudagraph_mode": "full"}'}, "FULL"),
        ({"enforce_eager": True, "compilation_config": {"cudagraph_mode": "FULL"}}, "NONE"),
        ({"compilation_config": CompilationConfig(cudagraph_mode=CUDAGraphMode.FULL)}, "FULL"),
        ({"compilation_config": {"mode": 3, "custom_ops": ["all"]}}, "FULL_DECODE_ONLY"),
        ({"max_cudagraph_capture_size": 0}, "NONE"),
        ({"cudagraph_capture_sizes": []}, "NONE"),
        ({"platform": "reference", "compilation_config": {"cudagraph_mode": "FULL"}}, "NONE"),
    ],
)
def test_vllms_ways_to_ask(run, options, expected):
    assert run(**options)[0] == expected


@pytest.mark.parametrize(
    ("backend", "asked", "expected"),
    [
        ("CPU_ATTN", "PIECEWISE", "NONE"),
        ("CPU_ATTN", "FULL_AND_PIECEWISE", "FULL_DECODE_ONLY"),
        ("SDPA_PREFILL", "FULL", "FULL_DECODE_ONLY"),
        ("TORCH_SDPA", "FULL_DECODE_ONLY", "NONE"),
    ],
)
@pytest.mark.parametrize("because_of", ["splitting_ops", "the platform"])
def test_downgrades_without_pieces(run, monkeypatch, caplog, because_of, backend, asked, expected):
    config = {"cudagraph_mode": asked}
    if because_of == "splitting_ops":
        config["splitting_ops"] = []
    else:
        monkeypatch.setattr(CpuPlatform, "has_piecewise_graphs", False)
    mode, _, watch = run(attention_backend=backend, compilation_config=config)
    decode, mixed = RUNS_AS[expected]
    assert (mode, watch.ways) == (expected, {"decode": {decode}, "mixed": {mixed}})
    assert f"cudagraph_mode {asked} becomes {expected}: " in caplog.text


@pytest.mark.parametrize(
    ("platform", "backend", "expected", "way"),
    [
        ("cpu", "CPU_ATTN", "FULL_AND_PIECEWISE", "whole"),
        ("cpu", "UNIFORM", "FULL_AND_PIECEWISE", "whole"),
        ("cpu", "SDPA_PREFILL", "PIECEWISE", "pieces"),
        pytest.param("cuda", "FLASH_ATTN", "FULL_AND_PIECEWISE", "whole", marks=pytest.mark.gpu),
    ],
)
def test_steps_that_check_drafts(
    run, tiny_llama, monkeypatch, caplog, platform, backend, expected, way
):
    install(monkeypatch, LIBRARIES["FlashAttention 2"])
    drafts = {"method": "draft_model", "model": str(tiny_llama), "num_speculative_tokens": 2}
    mode, tokens, watch = run(
        platform,
        attention_backend=backend,
        speculative_config=drafts | {"adaptive": False},
        compilation_config={"cudagraph_mode": "FULL_AND_PIECEWISE"},
    )
    assert (mode, watch.ways["uniform"]) == (expected, {way})
    assert tokens == run("reference")[1]
    assert ("becomes PIECEWISE: speculation" in caplog.text) == (expected == "PIECEWISE")


def test_steps_are_padded_to_the_capture_sizes_and_larger_ones_run_eagerly(run):
    config = {"cudagraph_mode": "FULL", "cudagraph_capture_sizes": [2, 12, 500]}
    _, tokens, watch = run(compilation_config=config, max_cudagraph_capture_size=20)
    assert {(shape.num_tokens, shape.num_prefills > 0) for shape in watch.shapes} == {
        (2, False),
        (4, False),  # 12 sequences are more than max_num_seqs
        (12, True),
    }
    assert watch.ways["mixed"] == {"eager", "whole"}
    assert tokens == run(enforce_eager=True)[1]


@pytest.mark.gpu
def test_pieces_share_their_activations(tiny_llama):
    """A graph that kept each layer's inputs to attention would grow with the layers."""

    def graph_bytes(num_layers):
        layers = {"load_format": "dummy", "hf_overrides": {"num_hidden_layers": num_layers}}
        limits = {"max_model_len": 64, "max_num_seqs": 4, "max_num_batched_tokens": 28}
        options = {"dtype": "float16", "kv_cache_memory_bytes": 2**24, "optimization_level": 1}
        with LLM(str(tiny_llama), skip_tokenizer_init=True, **layers, **limits, **options) as llm:
            before = torch.cuda.memory_allocated()
            llm.generate({"prompt_token_ids": PROMPTS[0]}, PARAMS[0], use_tqdm=False)
            return torch.cuda.memory_allocated() - before

    graph_bytes(2)  # so that nothing below is allocated for the first time
    assert graph_bytes(30) < graph_bytes(2) + 2**16
