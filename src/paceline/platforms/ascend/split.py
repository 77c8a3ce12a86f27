"""Experts that are spread over ranks, and MC2: dispatch and combine fused with their exchange."""

import torch

from paceline.platforms.ascend.device import Npu, kernels
from paceline.platforms.ascend.experts import Experts, mix, route, run_sorted
from paceline.platforms.ascend.model import normalized
from paceline.platforms.ascend.soc import MC2
from paceline.platforms.collectives import Group
from paceline.platforms.split_ops import ExpertMethod, ExpertSpread, ExpertStep, Routed, SplitOps
from paceline.platforms.tensors import Norm


class AscendSplitOps(SplitOps):
    _npu: Npu
    _largest_decode: int
    _communicator: str | None = None

    def route(self, x: torch.Tensor, experts: Experts, *, norm: Norm) -> Routed:
        return route(self._npu, normalized(x, norm), experts)

    def apply_experts(
        self, routed: Routed, experts: Experts, held: range, *, residual: torch.Tensor | None
    ) -> torch.Tensor:
        mixed = mix(self._npu, routed, experts, held)
        return mixed if residual is None else residual + mixed

    def pick_expert_method(self, step: ExpertStep) -> str:
        return self._npu.soc.expert_method(step, self._largest_decode)

    def expert_methods(self) -> dict[str, ExpertMethod]:
        """Only the table picks MC2, since its kernels take few shapes."""
        return {MC2: self._by_mc2} if self._npu.soc.mc2 else {}

    def _by_mc2(
        self, group: Group, x: torch.Tensor, experts: Experts, norm: Norm, spread: ExpertSpread
    ) -> torch.Tensor:
        """No count reaches the host, so a graph can hold all of it."""
        limits, own = self._npu.soc.mc2, group.own_rows(x)
        assert limits is not None
        tokens, chosen, shares = self.route(own, experts, norm=norm)
        ranks = self._name_communicator(group), group.size, group.rank, spread.num_experts
        arrived, _, way_back, ends, counts, _, arrived_shares = (
            kernels.npu_moe_distribute_dispatch_v2(
                tokens,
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
        gathered: torch.Tensor = group.gather_rows(own + mixed, len(x))
        return gathered

    def _name_communicator(self, group: Group) -> str:
        """The kernels need one that carries nothing else. It is made during the warm-up."""
        if self._communicator is None:
            backend = group.duplicate()._get_backend(torch.device("npu"))
            self._communicator = str(backend.get_hccl_comm_name(group.rank))  # type: ignore[attr-defined]
        return self._communicator
