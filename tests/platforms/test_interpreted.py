"""No kernel escapes the comparison with the reference. Other files try many more cases."""

from dataclasses import replace

import pytest
import torch

from paceline.conformance import attention, experts, latent, media, model, sampling
from paceline.ops import (
    delta_rule,
    kimi_delta,
    ngrams,
    recurrent_cases,
    routing,
    short_conv,
    sparse,
    sparse_cases,
    streams,
)
from paceline.ops.recurrent_cases import Line
from paceline.platforms.mixture import Routing
from paceline.platforms.tensors import AttentionSpec
from tests.platforms import test_gpu_modes as modes
from tests.platforms import test_speculation_ops as speculation
from tests.support.attention_libraries import LIBRARIES, install
from tests.support.blocks import gather_and_scatter
from tests.support.kernels import HOPPER_ONLY, kernel_names
from tests.support.rig import Rig

BY_ONE_CASE = (
    *(sparse.find_rows, sparse.rotate_heads, sparse.store_entries, sparse.pool_entries),
    *(streams.project_streams, streams.gate_streams, streams.weigh_streams, streams.add_to_streams),
    *(sparse.list_positions, ngrams.look_up_ngrams, ngrams.gate_ngrams, routing.route_by_softplus),
)


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="the kernels run on the device itself")
def test_every_portable_kernel_agrees_with_the_reference_in_the_interpreter(monkeypatch):
    pytest.importorskip("triton")
    from paceline.platforms.gpu import flash
    from paceline.platforms.gpu.launcher import Launcher
    from tests.support.interpreter import SMALL_CHIP, InterpretedOps

    launched = set()

    class Noting(Launcher):
        def run(self, kernel, *args, **settings):
            launched.add(kernel.fn.__name__)
            super().run(kernel, *args, **settings)

    rig = Rig("interpreter", InterpretedOps(torch.float16, Noting(SMALL_CHIP)), torch.float16)
    rig.prompt_lengths = 5, 3, 2
    for rows, weight_format in ((1, None), (1, "int4")):
        model.check_linear(rig, rows, "silu_gate", 16, 128, weight_format)
    model.check_linear(rig, 5, "silu_gate", 16, 128)
    rig.ops._launcher.chip = replace(SMALL_CHIP, shared_memory=2**16)  # which leaves it to BLAS
    model.check_linear(rig, 5, "silu_gate", 16, 128)
    model.check_normalize(rig, centred=False)
    model.check_split_norms(rig, (70, 22))
    model.check_embed_take_and_first_rows(rig)
    model.check_runs_are_written_and_nothing_else(rig)
    model.check_op(rig, "keep_columns")
    model.check_op(rig, "apply_gates")
    model.check_op(rig, "add_branches")
    model.check_op(rig, "plan_states")
    model.check_op(rig, "match_suffix")
    model.check_op(rig, "prefer_timestamps")
    for name in ("map_columns", "mix_rows", "rotary_angles", "widen_bytes"):
        model.check_op(rig, name)
    media.check_segments(rig, (1, 1), 24)
    step = recurrent_cases.Step(1, [Line(1, 3, 1, 0, 0), Line(17, 5, 1, 1, 1)])
    batch = recurrent_cases.BATCH
    for op, case in (
        (short_conv, recurrent_cases.short_conv_case(step, 16)),
        (delta_rule, recurrent_cases.delta_rule_case(step, 1, 1, 16, 16)),
        (delta_rule, recurrent_cases.delta_rule_case(batch, 1, 1, 16, 16)),
        (kimi_delta, recurrent_cases.kimi_delta_case(step, 2, 16)),
        (sparse.choose_entries, sparse_cases.choose_entries_case([(70, 2)], 3, 22, 4, 5, True)),
        (sparse.choose_entries, sparse_cases.choose_entries_case([(800, 1)], 3, 22, 1, 5, True)),
        (sparse.attend_entries, sparse_cases.attend_entries_case([(70, 1)], 3, 48, 48, window=9)),
        (streams.project_streams, streams.project_streams_case(5, 2, 16, 6)),
        (streams.gate_streams, streams.gate_streams_case(5, 2, 16, 4, True)),
        *((op, next(op.cases())) for op in BY_ONE_CASE),
    ):
        model.check_results(rig, op, case, model.run_case(rig.ops, op, case))
    experts.check_mix_experts(rig, 6, 5, Routing(2, True))

    for check in (sampling.check_mask_and_bias, sampling.check_penalties):
        check(rig, vocab=100)
    sampling.check_rows_with_nan_or_nothing_allowed_draw_no_token(rig, vocab=100)
    for top_n in (5, 130):
        sampling.check_scores(rig, vocab=200, normalize=True, num_extra=3, top_n=top_n)

    speculation.test_following_tokens(rig)
    speculation.test_copy_columns(rig)
    speculation.test_spread_logits(rig)
    speculation.test_seek(rig, None, [20, 30])
    speculation.test_accept_drafts(rig)
    speculation.test_look_up_by_example(rig)

    monkeypatch.setattr("paceline.platforms.gpu.latent_tiles.LEAST_EXPANDED", 4)
    latent.check_latent_steps(rig, latent.Sizes(1, 16, 16, 16, 16), 16)

    source, target = gather_and_scatter(rig.ops._launcher)
    assert source == target

    rig.ops._launcher.chip = SMALL_CHIP
    modes.test_reading_a_shared_prefix_once_changes_nothing(rig)
    layer = AttentionSpec(2, 1, 16, 0.25)
    attention.check_steps(rig, layer, 16)
    install(monkeypatch, LIBRARIES["FlashAttention 3"])
    rig.ops._library = flash.find_library(9).load()
    attention.check_steps(rig, layer, 16)
    assert launched == kernel_names() - HOPPER_ONLY
