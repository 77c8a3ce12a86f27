"""HCCL, as gloo under another name, and the MC2 kernels that exchange tokens over it."""

import math
import os

import torch
import torch.distributed as dist

from tests.support.npu.chip import chip, require
from tests.support.npu.kernels import kernel, one_type

_NAMED = {}  # communicators that were named for a kernel


def register():
    def create(store, rank, size, timeout):
        return dist.ProcessGroupGloo(store, rank, size, timeout)

    def get_hccl_comm_name(backend, rank):
        require(rank == backend.rank(), "a communicator is named by its own rank")
        _NAMED[str(id(backend))] = backend
        return str(id(backend))

    dist.Backend.register_backend("hccl", create, devices=["npu", "cpu"])
    dist.ProcessGroupGloo.get_hccl_comm_name = get_hccl_comm_name


def collective(op, args, kwargs):
    group = dist.ProcessGroup.unbox(next(a for a in args if isinstance(a, torch.ScriptObject)))
    is_named = group._get_backend(torch.device("npu")) in _NAMED.values()
    require(not is_named, "MC2's communicator may carry nothing else")
    results = op(*args, **kwargs)
    dist.Work.unbox(results[-1] if isinstance(results, tuple) else results).wait()
    return finished(op, args)


def finished(op, args):
    """What the op returns, with work that is done: gloo's own can be waited for only once."""
    done = torch.futures.Future()
    done.set_result(None)
    work = torch._C._distributed_c10d._create_work_from_future(done).boxed()
    return (args[0], work) if len(op._schema.returns) == 2 else work


@kernel(on_310p=False)
def npu_moe_distribute_dispatch_v2(
    x,
    expert_ids,
    group_ep,
    ep_world_size,
    ep_rank_id,
    moe_expert_num,
    expert_scales,
    expert_token_nums_type,
):
    backend = _check(x, expert_ids, group_ep, ep_world_size, ep_rank_id, moe_expert_num)
    require(len(x) == len(expert_ids), "each token has a row of experts")
    require((expert_scales is not None) == chip.is_like_a2, "only the A2 dispatches shares")
    require(expert_token_nums_type == 0, "only running totals are emulated")
    sizes = _gather(backend, torch.tensor([len(x)]))
    require(sizes.unique().numel() == 1, "without global_bs, ranks have equally many tokens")
    held, top_k = moe_expert_num // ep_world_size, expert_ids.shape[1]
    everyone, local = (
        _gather(backend, x),
        _gather(backend, expert_ids).flatten() - ep_rank_id * held,
    )
    (sources,) = ((local >= 0) & (local < held)).nonzero(as_tuple=True)
    sources = sources[local[sources].argsort(stable=True)]

    room = len(everyone) * min(held, top_k)
    arrived = x.new_full((room, x.shape[1]), math.nan)
    arrived[: len(sources)] = everyone[sources // top_k]
    assist = torch.full((max(expert_ids.numel(), room * 128),), -1, dtype=torch.int32)
    assist[: len(sources)] = sources
    num_counts = moe_expert_num
    if expert_scales is not None and chip.code < 260:
        num_counts += 2 * len(everyone) * top_k * (ep_world_size // 8)
    return (
        arrived,
        torch.full((room,), math.nan),
        assist,
        local[sources].bincount(minlength=held).cumsum(0),
        torch.full((num_counts,), len(sources), dtype=torch.int32),
        torch.empty(0, dtype=torch.int32),
        torch.zeros(0 if expert_scales is None else room),
    )


@kernel(on_310p=False)
def npu_moe_distribute_combine_v2(
    expand_x,
    expert_ids,
    assist_info_for_combine,
    ep_send_counts,
    expert_scales,
    group_ep,
    ep_world_size,
    ep_rank_id,
    moe_expert_num,
    expand_scales,
):
    backend = _check(expand_x, expert_ids, group_ep, ep_world_size, ep_rank_id, moe_expert_num)
    one_type((torch.float32,), expert_scales)
    require(expert_scales.shape == expert_ids.shape, "each choice has a share")
    require((expand_scales is not None) == chip.is_like_a2, "only the A2 takes dispatched shares")
    require(len(assist_info_for_combine) >= 128 * len(expand_x), "these come from the dispatch")
    count = int(ep_send_counts[0])
    answers = torch.zeros(ep_world_size * expert_ids.numel(), expand_x.shape[1])
    answers[assist_info_for_combine[:count]] = expand_x[:count].float()
    backend.allreduce([answers]).wait()
    own = answers.view(ep_world_size, *expert_ids.shape, -1)[ep_rank_id]
    return (own * expert_scales[:, :, None]).sum(1).to(expand_x.dtype)


def _check(x, expert_ids, name, size, rank, num_experts):
    one_type((torch.float16, torch.bfloat16), x)
    one_type((torch.int32,), expert_ids)
    backend, hidden, (count, top_k) = _NAMED[name], x.shape[1], expert_ids.shape
    require((rank, size) == (backend.rank(), backend.size()), "the rank and size are the group's")
    require(num_experts <= 1024 and num_experts % size == 0, "experts must divide evenly")
    require(top_k <= 16, "a token has up to 16 experts")
    require(((expert_ids >= 0) & (expert_ids < num_experts)).all(), "an expert is out of range")
    require(expert_ids.sort().values.diff().all(), "a token's experts must differ")
    held = num_experts // size
    if chip.is_like_a2:
        require(size in (16, 32, 64, 128, 256) and held <= 24, "16 ranks up, of up to 24 experts")
        require(hidden <= 7168 and hidden % 32 == 0 and 0 < count <= 256, "H or BS is out of range")
        window = 2 * (count * size * min(held, top_k) * hidden * 2 + 2 * 2**20)
    else:
        require(2 <= size <= 768, "2 to 768 ranks")
        require(1024 <= hidden <= 8192 and 0 < count <= 512, "H or BS is out of range")
        sent, returned = _round(_round(2 * hidden, 32) + 64, 512), _round(2 * hidden, 512)
        window = 2 * count * (held * size * sent + (top_k + 1) * returned)
    require(window <= int(os.environ.get("HCCL_BUFFSIZE", 200)) * 2**20, "HCCL_BUFFSIZE is too low")
    return backend


def _round(size, multiple):
    return -(-size // multiple) * multiple


def _gather(backend, x):
    parts = [torch.empty_like(x) for _ in range(backend.size())]
    backend.allgather([parts], [x.contiguous()]).wait()
    return torch.cat(parts)
