"""The Triton kernels on GGUF's block formats: on a GPU, or else in the interpreter."""

import numpy as np
import pytest
import torch

from paceline.config import EngineArgs
from paceline.platforms.ggml import GGML_GROUPS, GgmlMatrix
from paceline.platforms.mixture import Mixture, RouterWeights, Routing

pytest.importorskip("gguf")
pytest.importorskip("triton")


@pytest.fixture(
    scope="module",
    params=[
        pytest.param("interpreter", marks=pytest.mark.slow),
        pytest.param("cuda", marks=pytest.mark.gpu),
    ],
)
def ops(request):
    if request.param == "cuda":
        from paceline.platforms.gpu.cuda import CudaPlatform

        return CudaPlatform().create_ops(torch.float16, EngineArgs("unused"))
    if torch.cuda.is_available():
        pytest.skip("the kernels run on the device itself")
    from tests.support.interpreter import InterpretedOps

    return InterpretedOps(torch.float16)


def noise(ops, kind, outputs, inputs, seed=0):
    size, generator = GGML_GROUPS[kind], torch.Generator().manual_seed(seed)
    rows = torch.randint(256, (outputs, inputs // size.weights * size.bytes), generator=generator)
    matrix = GgmlMatrix.of_noise(kind, rows.byte())
    return matrix.to(ops.load_device), matrix.dequantize()


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1)).half().float()


def gated(y):
    gate, up = y.chunk(2, -1)
    return torch.nn.functional.silu(gate) * up


def assert_close(actual, expected):
    errors = (actual.float().cpu() - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.max() < 4e-3


@pytest.mark.parametrize("kind", GGML_GROUPS)
def test_rows_and_products_are_those_of_the_librarys_values(ops, kind):
    matrix, exact = noise(ops, kind, 20, 3 * GGML_GROUPS[kind].weights)
    assert len(exact.unique()) > 500
    ids = ops.upload(np.array([19, 0, 7], np.int32))
    assert ops.embed(ops.pack_linear(matrix), ids).cpu().equal(exact[[19, 0, 7]].half())
    weight = ops.pack_linear(matrix, None, "silu_gate")
    for rows in (1, 5):
        x = normal(rows, exact.shape[1])
        assert_close(ops.linear(ops.pack_activations(x), weight), gated(x @ exact.T))


@pytest.mark.parametrize("rows", [1, 5])
def test_experts_of_two_types(ops, rows):
    ups, exact_ups = zip(*(noise(ops, "Q4_K", 64, 256, seed) for seed in (0, 1)), strict=True)
    downs, exact_downs = zip(*(noise(ops, "Q5_0", 256, 32, seed) for seed in (2, 3)), strict=True)
    router = RouterWeights(Routing(2, True), torch.zeros(2, 256, device=ops.load_device))
    experts, x = ops.pack_experts(Mixture(router, ups, downs, "silu_gate")), normal(rows, 256)
    routed = ops.route(ops.pack_activations(x), experts, norm=None)
    each = [gated(x @ up.T) @ down.T for up, down in zip(exact_ups, exact_downs, strict=True)]
    assert_close(ops.apply_experts(routed, experts, range(2), residual=None), sum(each) / 2)
