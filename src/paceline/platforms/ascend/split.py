"""Experts that are spread over ranks, and MC2: dispatch and combine fused with their exchange."""

import torch

from paceline.platforms.ascend.device import Npu, kernels
from paceline.platforms.ascend.experts import Experts, run_sorted
from paceline.platforms.ascend.model import normalized
from paceline.platforms.ascend.soc import MC2
from paceline.platforms.collectives import Group
from paceline.platforms.expert_dispatch import gather_mixture
from paceline.platforms.mixture import Routed
from paceline.platforms.split_ops import ExpertMethod, ExpertSpread, ExpertStep, SplitOps


class AscendSplitOps(SplitOps):
    _npu: Npu
    _largest_decode: int
    _communicator: str | None = None

    def pick_expert_method(self, step: ExpertStep) -> str:
        return self._npu.soc.expert_method(step, self._largest_decode)

    def expert_methods(self) -> dict[str, ExpertMethod]:
        """Only the table picks MC2, since its kernels take few shapes."""
        return {MC2: self._by_mc2} if self._npu.soc.mc2 else {}

    def _by_mc2(
        self,
        group: Group,
        routed: Routed,
        experts: Experts,
        spread: ExpertSpread,
        residual: torch.Tensor | None,
        shared: torch.Tensor | None,
    ) -> torch.Tensor:
        """No count reaches the host, so a graph can hold all of it."""
        limits = self._npu.soc.mc2
        assert limits is not None
        tokens, chosen, shares = map(group.own_rows, (routed.x, routed.chosen, routed.shares))
        ranks = self._name_communicator(group), group.size, group.rank, spread.num_experts
        arrived, _, way_back, ends, counts, _, arrived_shares = (
            kernels.npu_moe_distribute_dispatch_v2(
                normalized(tokens, routed.norm),
                chosen,
                *ranks,
                expert_scales=shares if limits.dispatches_shares else None,
                expert_token_nums_type=0,
            )
        )
        mixed = kernels.npu_moe_distribute_combine_v2(
            run_sorted(self._npu, arrived, experts, ends),
            chosen,
            way_back,
            counts,
            shares,
            *ranks,
            expand_scales=arrived_shares if limits.dispatches_shares else None,
        )
        gathered: torch.Tensor = gather_mixture(group, mixed, routed, residual, shared)
        return gathered

    def _name_communicator(self, group: Group) -> str:
        """The kernels need one that carries nothing else. It is made during the warm-up."""
        if self._communicator is None:
            backend = group.duplicate()._get_backend(torch.device("npu"))
            self._communicator = str(backend.get_hccl_comm_name(group.rank))  # type: ignore[attr-defined]
        return self._communicator
