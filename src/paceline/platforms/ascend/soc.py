"""The table of SoC families. Nothing else names a chip."""

import os
from collections.abc import Callable, Container
from dataclasses import dataclass

from paceline.config.parallel import ALL_GATHER, ALL_TO_ALL
from paceline.exceptions import ConfigError
from paceline.platforms.split_ops import ExpertStep

MC2 = "mc2"


@dataclass(frozen=True)
class Mc2Limits:
    """What the fused dispatch and combine kernels take."""

    num_ranks: Container[int]
    hidden_sizes: Container[int]
    tokens_per_rank: int
    experts_per_rank: int = 1024
    dispatches_shares: bool = False  # whether the shares travel with the tokens


@dataclass(frozen=True)
class Soc:
    family: str
    codes: range  # of `torch_npu.npu.get_soc_version`
    prefix: str  # of SOC_VERSION
    mc2: Mc2Limits | None
    otherwise: Callable[[ExpertStep], str]  # where MC2 does not fit
    dtypes: tuple[str, ...] = ("bfloat16", "float16")  # the first is the default
    has_fused_ops: bool = True  # for attention, rotation, SwiGLU and routing

    def expert_method(self, step: ExpertStep, largest_decode: int) -> str:
        if step.num_ranks == 1:
            return ALL_GATHER
        if step.has_adapters:
            return ALL_TO_ALL
        return MC2 if self.mc2 and _fits(step, self.mc2, largest_decode) else self.otherwise(step)


def _gather(step: ExpertStep) -> str:
    return ALL_GATHER


def _all_to_all(step: ExpertStep) -> str:
    return ALL_TO_ALL


def _whichever_sends_less(step: ExpertStep) -> str:
    return ALL_GATHER if step.num_ranks <= step.top_k else ALL_TO_ALL


_ACROSS_SERVERS = Mc2Limits((16, 32, 64, 128, 256), range(32, 7169, 32), 256, 24, True)
_WITHIN_A_POD = Mc2Limits(range(2, 769), range(1024, 8193), 512)

SOCS = (
    Soc("310P", range(200, 206), "ascend310p", None, _gather, ("float16",), has_fused_ops=False),
    Soc("A2", range(220, 226), "ascend910b", _ACROSS_SERVERS, _gather),
    Soc("A3", range(250, 257), "ascend910_93", _WITHIN_A_POD, _all_to_all),
    Soc("A5", range(260, 261), "ascend950", _WITHIN_A_POD, _whichever_sends_less),
    Soc("A6", range(270, 271), "ascend960", _ACROSS_SERVERS, _gather),
)


def find_soc(read_code: Callable[[], int]) -> Soc:
    """The family that SOC_VERSION names, or else the chip's own."""
    prefixes = ", ".join(f"{soc.prefix}* ({soc.family})" for soc in SOCS)
    if name := os.environ.get("SOC_VERSION", "").strip():
        for soc in SOCS:
            if name.lower().startswith(soc.prefix):
                return soc
        raise ConfigError(
            f"SOC_VERSION is {name!r}, which names no known Ascend family. "
            f"Unset it to read the chip, or use one of: {prefixes}."
        )
    code = read_code()
    for soc in SOCS:
        if code in soc.codes:
            return soc
    known = ", ".join(f"{_span(soc.codes)} ({soc.family})" for soc in SOCS)
    raise ConfigError(
        f"The Ascend chip reports SoC code {code}, but the known codes are {known}. To run it "
        f"as one of those families, set SOC_VERSION to {prefixes}, and try paceline doctor --check."
    )


def _span(codes: range) -> str:
    return f"{codes[0]}-{codes[-1]}" if len(codes) > 1 else str(codes[0])


def _fits(step: ExpertStep, limits: Mc2Limits, largest_decode: int) -> bool:
    """MC2 reserves room for the worst routing, so it is for steps of decode size."""
    per_rank, spare = divmod(step.num_experts, step.num_ranks)
    most_tokens = min(-(-largest_decode // step.num_ranks), limits.tokens_per_rank)
    return (
        step.num_ranks in limits.num_ranks
        and step.hidden_size in limits.hidden_sizes
        and _tokens_per_rank(step) <= most_tokens
        and not spare
        and per_rank <= limits.experts_per_rank
        and step.num_experts <= 1024
        and step.top_k <= 16
        and _window_bytes(step) <= _hccl_buffer_bytes()
    )


def _tokens_per_rank(step: ExpertStep) -> int:
    return -(-step.num_tokens // step.num_ranks)


def _window_bytes(step: ExpertStep) -> int:
    """At least what any family's kernels ask of the communicator's buffer."""
    token_bytes = -(-(2 * step.hidden_size + 96) // 512) * 512
    return (
        2 * _tokens_per_rank(step) * (step.num_experts + step.top_k + 1) * token_bytes + 4 * 2**20
    )


def _hccl_buffer_bytes() -> int:
    megabytes = os.environ.get("HCCL_BUFFSIZE", "")
    return (int(megabytes) if megabytes.isdecimal() else 200) * 2**20
