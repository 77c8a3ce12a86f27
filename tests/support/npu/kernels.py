"""torch_npu's custom ops on host tensors, with the limits that its documents put on each.

Parameters are named as in the schemas. The documents cover the 310P, A2 and A3, and only some ops
of the A5. Later chips are held to the A2's limits.
"""

import math

import torch
from torch.nn import functional

from tests.support.npu.chip import chip, require

KERNELS = {}
_HALVES = torch.float16, torch.bfloat16
_FLOATS = *_HALVES, torch.float32


def kernel(*, on_310p):
    def register(function):
        def checked(**arguments):
            require(on_310p or not chip.is_310p, f"a 310P has no {function.__name__}")
            return function(**arguments)

        checked.__wrapped__ = function
        KERNELS[function.__name__] = checked
        return function

    return register


def one_type(choices, *tensors):
    types = {tensor.dtype for tensor in tensors}
    require(len(types) == 1 and types <= set(choices), f"{types} is not one of {choices}")


@kernel(on_310p=True)
def npu_rms_norm(self, gamma, epsilon):
    one_type(_FLOATS, self, gamma)
    require(2 <= self.ndim <= 8 and gamma.shape == self.shape[-1:], "gamma spans the last axis")
    scale = (self.float().square().mean(-1, keepdim=True) + epsilon).rsqrt()
    return (self.float() * scale * gamma).to(self.dtype), scale


@kernel(on_310p=False)
def npu_swiglu(self, dim):
    one_type(_FLOATS, self)
    require(self.shape[dim] % 2 == 0, "the axis has two halves")
    gate, up = self.float().chunk(2, dim)
    return (functional.silu(gate) * up).to(self.dtype)


@kernel(on_310p=False)
def npu_rotary_mul(self, r1, r2):
    one_type(_FLOATS, self, r1, r2)
    batch, length, heads, dim = self.shape
    require(r1.shape == r2.shape == (1, length, 1, dim), "BSND takes angles of 1S1D")
    require(dim < 896 and dim % 2 == 0 and max(batch, heads) < 1000, "D < 896 and B, N < 1000")
    first, second = self.chunk(2, -1)
    return r1 * self + r2 * torch.cat([-second, first], -1)


@kernel(on_310p=True)
def npu_scatter_nd_update_(self, indices, updates):
    one_type((*_FLOATS, torch.bool), self, updates)
    one_type((torch.int32, torch.int64), indices)
    require(indices.ndim >= 2 and indices.shape[-1] <= self.ndim, "indices end in an axis of axes")
    shape = indices.shape[:-1] + self.shape[indices.shape[-1] :]
    require(updates.shape == shape, f"updates must be {shape}")
    sizes = torch.tensor(self.shape[: indices.shape[-1]])
    require(((indices >= 0) & (indices < sizes)).all(), "an index is out of bounds")
    return self.index_put_(indices.long().unbind(-1), updates)


@kernel(on_310p=False)
def npu_fused_infer_attention_score(
    query,
    key,
    value,
    atten_mask,
    actual_seq_lengths_kv,
    block_table,
    num_heads,
    scale,
    pre_tokens,
    next_tokens,
    input_layout,
    num_key_value_heads,
    sparse_mode,
    inner_precise,
    block_size,
):
    heads = num_heads, num_key_value_heads or num_heads
    _check_attention(query, key, value, atten_mask, heads, input_layout, inner_precise)
    if query.shape[1] == 1:  # the sparse modes do not apply
        paging = block_table, block_size, actual_seq_lengths_kv
        out = _decode(query, key, value, atten_mask, paging, heads, scale, (2**16, 2**18))
        return out, torch.empty(0)
    require(block_table is None and not actual_seq_lengths_kv, "paged prefills are not emulated")
    require(len(query) == len(key) == 1, "batches of prefills are not emulated")
    require(query.shape[2] < 65535, "BSH needs N * D below 65535")
    count, length = query.shape[1], key.shape[1]
    distances = torch.arange(length - count, length)[:, None] - torch.arange(length)
    if sparse_mode == 0:
        require(atten_mask is None, "full masks are not emulated")
        hidden = torch.zeros_like(distances, dtype=torch.bool)
    else:
        require(sparse_mode in (3, 4) and count <= length, "only modes 0, 3 and 4 are emulated")
        require(atten_mask is not None and atten_mask.shape == (2048, 2048), "the mask is 2048²")
        corner = atten_mask[-3:, -3:].int().tolist()
        require(corner == [[0, 1, 1], [0, 0, 1], [0, 0, 0]], "the mask keeps the lower triangle")
        before, after = (pre_tokens, next_tokens) if sparse_mode == 4 else (length, 0)
        hidden = (distances > before) | (distances < -after)
    return _attend(query[0], key[0], value[0], hidden, heads, scale)[None], torch.empty(0)


@kernel(on_310p=True)
def npu_incre_flash_attention(
    query,
    key,
    value,
    atten_mask,
    actual_seq_lengths,
    block_table,
    num_heads,
    scale_value,
    input_layout,
    num_key_value_heads,
    block_size,
    inner_precise,
):
    require(not (chip.is_310p and num_key_value_heads), "a 310P has no grouped queries")
    require(query.shape[1] == 1, "each sequence has one query")
    heads = num_heads, num_key_value_heads or num_heads
    _check_attention(query, key, value, atten_mask, heads, input_layout, inner_precise)
    paging = block_table, block_size, actual_seq_lengths
    limits = (2**8, 2**16) if chip.is_310p else (2**16 - 1, 2**18)
    return _decode(query, key, value, atten_mask, paging, heads, scale_value, limits)


def _check_attention(query, key, value, mask, heads, layout, inner_precise):
    one_type(_HALVES, query, key, value)
    require(layout == "BSH" and query.ndim == key.ndim == 3, "only BSH is emulated")
    require(inner_precise == 0, "only the precise mode is emulated")
    inputs = [tensor for tensor in (query, key, value, mask) if tensor is not None]
    require(all(tensor.is_contiguous() for tensor in inputs), "inputs must be contiguous")
    require(mask is None or mask.dtype in (torch.bool, torch.int8, torch.uint8), "a mask of bytes")
    (num_heads, kv_heads), dim = heads, query.shape[2] // heads[0]
    require(key.shape == value.shape and key.shape[2] == kv_heads * dim, "heads of one size")
    require(dim % 16 == 0 and dim <= 512, "D is a multiple of 16, up to 512")
    require(num_heads <= 256 and num_heads % kv_heads == 0, "N is up to 256, in whole groups")
    require(num_heads <= 64 * kv_heads, "a group has up to 64 heads")


def _decode(query, key, value, mask, paging, heads, scale, limits):
    (table, block_size, lengths), (max_batch, max_length) = paging, limits
    require(table is not None and lengths, "paging needs a block table and lengths")
    require(table.dtype == torch.int32 and table.ndim == 2, "the block table is an int32 matrix")
    require(len(table) == len(query) == len(lengths) <= max_batch, "one of each per sequence")
    require(key.shape[1] == block_size <= 512 and block_size % 16 == 0, "blocks of 16 to 512")
    require(key.shape[2] < 2**16 and key.numel() < 2**31, "the cache is too large")
    require(min(lengths) >= 0 and max(lengths) <= max_length, "a length is out of range")
    needs = [-(-length // block_size) for length in lengths]
    require(max(needs) <= table.shape[1], "the block table is too narrow")
    require(sum(needs) <= len(key), "the sequences name more blocks than the cache has")
    if mask is not None:
        require(mask.shape[:3] == (len(query), 1, 1), "the mask is [B, 1, 1, S]")
        require(mask.shape[3] >= table.shape[1] * block_size, "the mask must span the table")
    out = torch.full_like(query, math.nan)
    for seq, (length, need) in enumerate(zip(lengths, needs, strict=True)):
        if length:
            blocks = table[seq, :need]
            k, v = (x.index_select(0, blocks).flatten(0, 1)[:length] for x in (key, value))
            hidden = torch.zeros(1, length) if mask is None else mask[seq, 0, :, :length]
            out[seq] = _attend(query[seq], k, v, hidden.bool(), heads, scale)
    return out


def _attend(query, key, value, hidden, heads, scale):
    """As on the device, a masked NaN among the values spoils the result."""
    q = query.float().unflatten(1, (heads[1], heads[0] // heads[1], -1)).permute(1, 2, 0, 3)
    k, v = (x.float().unflatten(1, (heads[1], 1, -1)).permute(1, 2, 0, 3) for x in (key, value))
    weights = (q @ k.mT).mul_(scale).masked_fill_(hidden, -math.inf).softmax(-1)
    return (weights @ v).permute(2, 0, 1, 3).flatten(1).to(query.dtype)


@kernel(on_310p=True)
def npu_grouped_matmul(x, weight, group_list, split_item, group_type, group_list_type):
    ([rows], [weights]), ends = (x, weight), group_list.tolist()
    one_type((torch.float16,) if chip.is_310p else _FLOATS, rows, weights)
    require(split_item in (2, 3) and group_type == 0, "one result, with groups of rows")
    require(group_list_type == 0, "only running totals are emulated")
    require(group_list.dtype == torch.int64 and group_list.ndim == 1, "groups are int64")
    require(rows.ndim == 2 and weights.ndim == 3, "x is a matrix, and weight a stack of them")
    require(len(ends) == len(weights) <= 1024, "one end for each of up to 1,024 groups")
    require(sorted([0, *ends, len(rows)]) == [0, *ends, len(rows)], "ends ascend, within x")
    require(max(weights.shape[1:]) < 2**16, "K and N are below 65536")
    require(not chip.is_310p or weights.shape[2] % 16 == 0, "a 310P needs N in multiples of 16")
    out = rows.new_full((len(rows), weights.shape[2]), math.nan)
    for start, end, matrix in zip([0, *ends], ends, weights, strict=False):
        out[start:end] = rows[start:end].float() @ matrix.float()
    return [out]


@kernel(on_310p=False)
def npu_moe_gating_top_k_softmax(x, finished, k):
    one_type(_FLOATS, x)
    require(finished is None and 0 < k <= min(x.shape[-1], 1024), "k is out of range")
    require(not x.isnan().any(), "the experts for NaN are not documented")
    ranked = x.float().softmax(-1).sort(descending=True, stable=True)
    rows = torch.arange(len(x) * k, dtype=torch.int32).view(k, -1).T
    return ranked.values[:, :k].to(x.dtype), ranked.indices[:, :k].int(), rows


@kernel(on_310p=False)
def npu_moe_init_routing_v2(
    x,
    expert_idx,
    active_num,
    expert_capacity,
    expert_num,
    expert_tokens_num_type,
    expert_tokens_num_flag,
    active_expert_range,
):
    one_type(_FLOATS, x)
    one_type((torch.int32,), expert_idx)
    flat = expert_idx.flatten()
    require(0 < expert_num <= 10240 and expert_capacity >= 0, "a count is out of range")
    require(((flat >= 0) & (flat < expert_num)).all(), "an expert is out of range")
    require(expert_tokens_num_flag and expert_tokens_num_type == 1, "it gives counts, not totals")
    require(active_expert_range == [0, expert_num], "only the whole range is emulated")
    require(active_num in (-1, 0, len(flat)), "dropped tokens are not emulated")
    order = flat.argsort(stable=True)
    scales = torch.full((len(flat),), math.nan)
    counts = flat.bincount(minlength=expert_num)
    return x[order // expert_idx.shape[1]], order.argsort().int(), counts, scales


@kernel(on_310p=False)
def npu_moe_token_unpermute(permuted_tokens, sorted_indices, probs):
    one_type(_FLOATS, permuted_tokens)
    one_type(_FLOATS, probs)
    one_type((torch.int32,), sorted_indices)
    require(probs.shape[1] <= 512 and probs.numel() == len(permuted_tokens), "a share per row")
    is_permutation = sorted_indices.sort().values.tolist() == list(range(probs.numel()))
    require(is_permutation, "the indices name each row once")
    rows = permuted_tokens[sorted_indices].float().unflatten(0, probs.shape)
    return (rows * probs[:, :, None]).sum(1).to(permuted_tokens.dtype)
