"""Tensors that are loaded in place give what a new engine gives, or are refused and never serve."""

import json
import subprocess
import sys

import pytest
import torch

from paceline import SamplingParams
from paceline.exceptions import ValidationError, WeightsMissingError, WeightUpdateError
from paceline.models import updates
from paceline.outputs import WeightVersionSpan
from paceline.process import child_environment
from tests.models.test_families import CASES, write
from tests.models.test_quantized import PACKERS, SIZES
from tests.support import packers
from tests.support.models import load_in_transformers, write_tiny_model
from tests.training.support import (
    PARAMS,
    PROMPT,
    Trainer,
    load_singly,
    methods_of,
    model_of,
    saved_with,
    scores,
    scores_of,
    start,
    tensors_of,
    trained,
)

ONE_OF_EACH_FAMILY = list({case.split()[0]: case for case in reversed(CASES)}.values())
CUDA = pytest.param("cuda", marks=pytest.mark.gpu)
Q, K, V = (f"model.layers.0.self_attn.{name}_proj.weight" for name in "qkv")


def check_family(tmp_path, case, **options):
    """First the parameters under transformers' names in memory, and then the checkpoint's files."""
    old = write(tmp_path / "old", case)
    model = load_in_transformers(old)
    model.load_state_dict(trained(dict(model.named_parameters())), strict=False)
    model.save_pretrained(tmp_path / "new")
    with start(old, **options) as llm:
        before = scores(llm)
        load_singly(llm, dict(model.named_parameters()))
        after = scores(llm)
        load_singly(llm, tensors_of(old))
        assert scores(llm) == before
    assert before != after == scores_of(tmp_path / "new", **options)


@pytest.mark.parametrize("case", ONE_OF_EACH_FAMILY)
def test_every_family(tmp_path, case):
    check_family(tmp_path, case)


@pytest.mark.parametrize("platform", ["cpu", "reference", CUDA])
@pytest.mark.parametrize(("case", "kind"), [("qwen2", "int4"), ("mixtral", "int8")])
def test_weights_that_are_quantized_as_they_load(tmp_path, platform, case, kind):
    check_family(tmp_path, case, platform=platform, quantization=kind)


def test_a_checkpoint_of_mixed_formats(tmp_path):
    source, packer = write_tiny_model(tmp_path / "a", "llama", **SIZES), "compressed-tensors mixed"
    retrained = saved_with(source, tmp_path / "b", trained(tensors_of(source)))
    old, _ = packers.write_quantized(source, tmp_path / "old", PACKERS[packer])
    new, _ = packers.write_quantized(retrained, tmp_path / "new", PACKERS[packer])
    with start(old) as llm:
        before = scores(llm)
        with pytest.raises(ValidationError, match=r"no tensor|checkpoint's format"):
            model_of(llm).load_weights(list(tensors_of(retrained).items()))
        load_singly(llm, tensors_of(new))
        assert before != scores(llm) == scores_of(new)


def test_an_engine_with_dummy_weights_takes_experts_one_by_one(tmp_path):
    folder = write(tmp_path, "qwen3_moe")
    with start(folder, load_format="dummy") as llm:
        load_singly(llm, tensors_of(folder))
        assert scores(llm) == scores_of(folder)


def test_mixtures_do_not_pile_up_for_buffers_that_never_come(tmp_path, monkeypatch):
    fields = CASES["minimax_m2"] | {"num_hidden_layers": 4}
    folder = write_tiny_model(tmp_path / "old", "minimax_m2", **fields)
    tensors = {n: one for n, one in trained(tensors_of(folder)).items() if "e_score" not in n}
    monkeypatch.setattr(updates, "_MOST_WAITING_BYTES", 0)
    with start(folder) as llm:
        load_singly(llm, tensors)
        assert len(llm.llm_engine.model_executor.driver_worker.weight_keeper._updater._waiting) == 1
        assert scores(llm) == scores_of(saved_with(folder, tmp_path / "new", tensors))


def test_a_tied_head_follows_the_embedding_and_cannot_part_from_it(tiny_qwen3, tmp_path):
    name, stored = "model.embed_tokens.weight", tensors_of(tiny_qwen3)
    both = saved_with(tiny_qwen3, tmp_path / "both", {"lm_head.weight": stored[name].clone()})
    embedding = trained(stored)[name]
    expected = scores_of(saved_with(tiny_qwen3, tmp_path / "new", {name: embedding}))
    with start(both) as llm:
        load_singly(llm, {name: embedding})
        assert scores(llm) == expected
        with pytest.raises(ValidationError, match="ties them"):
            load_singly(llm, {name: embedding, "lm_head.weight": stored[name]})
        with pytest.raises(WeightsMissingError, match="unfinished"):
            scores(llm)
        load_singly(llm, {"lm_head.weight": embedding.float()})
        assert scores(llm) == expected


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        (Q.replace("q_proj", "q_prj"), torch.ones(192, 192), f"no tensor.*Did you mean '{Q}'"),
        (
            Q,
            torch.ones(96, 192),
            r"F32 \[96, 192\], but the model has floats of shape \[192, 192\]",
        ),
        (Q, torch.ones(192, 192, dtype=torch.int8), "I8"),
        (Q, None, "a name and a tensor"),
    ],
)
def test_a_wrong_tensor_is_refused_before_its_list_is_touched(old, new, name, tensor, message):
    with start(old.folder) as llm:
        with pytest.raises(ValidationError, match=message):
            model_of(llm).load_weights([*new.tensors.items(), (name, tensor)])
        assert scores(llm) == old.scores and llm.get_weight_version() == "default"


def test_an_unfinished_update_never_serves(old, new):
    def interrupted():
        yield from list(new.tensors.items())[:8]
        raise KeyboardInterrupt

    with start(old.folder) as llm:
        llm.start_weight_update()
        load_singly(llm, new.tensors)
        for call in (lambda: scores(llm), llm.sleep):
            with pytest.raises(WeightUpdateError, match="finish_weight_update"):
                call()
        with pytest.raises(ValidationError):
            llm.update_weights({"update_info": {"weights": [(Q, torch.ones(3))]}})
        with pytest.raises(WeightUpdateError, match="unfinished"):
            llm.finish_weight_update()
        assert scores(llm) == old.scores

        with pytest.raises(KeyboardInterrupt):
            model_of(llm).load_weights(interrupted())
        with pytest.raises(WeightsMissingError, match="unfinished"):
            scores(llm)
        load_singly(llm, new.tensors)
        assert scores(llm) == new.scores


def test_what_an_update_leaves_out_keeps_its_value_or_is_asked_for(old, new, tmp_path):
    some = {name: new.tensors[name] for name in (Q, V)}
    folder = saved_with(old.folder, tmp_path / "own", {})
    with start(folder) as llm:
        load_singly(llm, some)
        assert scores(llm) == scores_of(saved_with(old.folder, tmp_path / "some", some))
        load_singly(llm, {K: new.tensors[K]})
        with pytest.raises(WeightsMissingError, match=f"{Q} and 1 more"):
            scores(llm)  # not the checkpoint's Q and V
        load_singly(llm, new.tensors)
        assert scores(llm) == new.scores

        (folder / "model.safetensors").write_bytes((new.folder / "model.safetensors").read_bytes())
    with start(folder) as llm:
        (folder / "model.safetensors").write_bytes((old.folder / "model.safetensors").read_bytes())
        load_singly(llm, some)
        with pytest.raises(WeightsMissingError, match=r"files .* have changed"):
            scores(llm)


def test_versions_and_the_cache_follow_the_weights(old, new):
    params = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True)
    with start(old.folder) as llm, start(new.folder) as fresh:
        engine = llm.llm_engine
        [[before]] = (one.outputs for one in llm.generate(PROMPT, params, use_tqdm=False))
        assert before.weight_versions == [WeightVersionSpan("default", 0, 12)]
        engine.add_request("running", PROMPT, params)
        for _ in range(4):
            engine.step()
        llm.start_weight_update()
        llm.update_weights({"update_info": {"weights": new.tensors.items()}})
        llm.finish_weight_update("step 7")
        while engine.has_unfinished_requests():
            outputs = engine.step()
        [sample] = outputs[0].outputs
        first, second = sample.weight_versions
        assert (first.version, second.version, second.end) == ("default", "step 7", 12)
        assert sample.token_ids[: first.end] == before.token_ids[: first.end] != []
        so_far = {"prompt_token_ids": PROMPT["prompt_token_ids"] + sample.token_ids[: first.end]}
        rest = fresh.generate(so_far, params, use_tqdm=False)[0].outputs[0].token_ids
        assert sample.token_ids[first.end :] == rest[: 12 - first.end]

        assert llm.generate(PROMPT, PARAMS, use_tqdm=False)[0].num_cached_tokens == 32
        load_singly(llm, old.tensors)
        [result] = llm.generate(PROMPT, PARAMS, use_tqdm=False)
        assert (result.num_cached_tokens, result.outputs[0].weight_versions[0].version) == (0, "2")


@pytest.mark.slow
def test_experts_and_stages_on_several_ranks(tmp_path):
    old = write(tmp_path / "old", "granitemoe")  # whose head is tied, and on another stage
    tensors = trained(tensors_of(old))
    new = saved_with(old, tmp_path / "new", tensors)
    options = {"tensor_parallel_size": 2, "pipeline_parallel_size": 2, "cpu_threads": 1}
    options |= {"enable_expert_parallel": True, "weight_transfer_config": {"backend": "gloo"}}
    with start(old, **options) as llm:
        before = scores(llm)
        trainer = Trainer(methods_of(llm), llm.get_world_size(), packed=False)
        trainer.update(tensors)
        after = scores(llm)
        trainer.update(tensors_of(old))
        assert scores(llm) == before
    for ours, theirs in zip(after, scores_of(new), strict=True):
        assert ours == pytest.approx(theirs, abs=0.02)
    assert after != before


LAUNCHED = """
import json, sys, torch.distributed as dist
from tests.training.support import load_singly, scores, start, tensors_of

meeting = {"rank": int(sys.argv[4]), "world_size": 2, "init_method": f"file://{sys.argv[3]}"}
dist.init_process_group("gloo", **meeting)  # the trainer's
options = {"distributed_executor_backend": "external_launcher", "enable_sleep_mode": True}
with start(sys.argv[1], tensor_parallel_size=2, cpu_threads=1, **options) as llm:
    results = [scores(llm)]
    llm.sleep(level=2)
    llm.wake_up(tags=["weights"])
    load_singly(llm, tensors_of(sys.argv[2]))
    llm.wake_up(tags=["kv_cache"])
    results.append(scores(llm))
dist.barrier()  # which is still there
print(json.dumps(results))
"""


def test_ranks_that_a_trainer_has_launched(old, new, tmp_path):
    command = [sys.executable, "-c", LAUNCHED, old.folder, new.folder, tmp_path / "store"]
    environment = child_environment() | {"WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo"}
    ranks = [
        subprocess.Popen([*command, rank], env=environment | {"RANK": rank}, stdout=subprocess.PIPE)
        for rank in "01"
    ]
    try:
        first, second = (
            json.loads(rank.communicate(timeout=240)[0].splitlines()[-1]) for rank in ranks
        )
    finally:
        for rank in ranks:
            rank.kill()
    assert first == second
    for results, checkpoint in zip(first, (old, new), strict=True):
        for ours, theirs in zip(results, checkpoint.scores, strict=True):
            assert {int(token): x for token, x in ours.items()} == pytest.approx(theirs, abs=0.02)
