"""Stand-ins for FlashAttention and AITER, with their signatures and their demands on a caller.

On a GPU they copy each sequence's pages together and call PyTorch's own FlashAttention kernel.
On the CPU they multiply whole pages, as the real ones may, so a stale NaN spoils the result.
"""

import sys
from types import ModuleType

import torch


def _paged(q, k, v, starts, max_q, lengths, blocks, scale, causal, window, softcap):
    assert q.dtype == k.dtype == v.dtype and q.dtype in (torch.float16, torch.bfloat16)
    assert starts.dtype == lengths.dtype == blocks.dtype == torch.int32
    assert all(x.is_contiguous() for x in (starts, lengths, blocks))
    assert q.stride(-1) == k.stride(-1) == v.stride(-1) == 1
    assert len(starts) - 1 == len(lengths) == len(blocks) and q.shape[2] == k.shape[3]
    assert max_q > 1 or len(q) == len(lengths)  # FlashAttention 2 reshapes such queries
    page, width = k.shape[1], k.shape[1] * blocks.shape[1]
    k, v = (x.index_select(0, blocks.flatten()).flatten(0, 1) for x in (k, v))
    if q.is_cuda and not softcap:
        key_starts = torch.arange(len(starts), dtype=torch.int32, device=q.device) * width
        sides = {"window_size_left": window[0], "window_size_right": window[1]}
        return torch.ops.aten._flash_attention_forward(
            *(q, k, v, starts, key_starts, max(max_q, 2), width, 0.0, causal, False),
            scale=scale,
            seqused_k=lengths,
            **(sides if window[0] >= 0 else {}),
        )[0]
    out = torch.full_like(q, torch.nan)
    spans = zip(starts.tolist(), starts[1:].tolist(), lengths.tolist(), strict=False)
    for seq, (start, end, length) in enumerate(spans):
        assert end - start <= min(max_q, length)
        pages = slice(seq * width, seq * width + -(-length // page) * page)
        keys, values = (
            x[pages].float().repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v)
        )
        scores = torch.einsum("nhd,mhd->hnm", q[start:end].float(), keys) * scale
        scores = softcap * (scores / softcap).tanh() if softcap else scores
        positions = torch.arange(len(keys), device=q.device)
        back = torch.arange(length - (end - start), length, device=q.device)[:, None] - positions
        hidden = (
            (positions >= length) | ((back < 0) & causal) | ((back > window[0]) & (window[0] >= 0))
        )
        weights = scores.masked_fill(hidden, -torch.inf).softmax(-1)
        out[start:end] = torch.einsum("hnm,mhd->nhd", weights, values)
    return out


# fmt: off
def flash_attn_varlen_func(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p=0.0,
    softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, *, block_table=None,
):
    assert k.shape[1] % 256 == 0 and max_seqlen_k <= k.shape[1] * block_table.shape[1]
    return _paged(
        q, k, v, cu_seqlens_q, max_seqlen_q, cu_seqlens_k.diff(), block_table,
        softmax_scale, causal, window_size, softcap,
    )


def flash_attn_with_kvcache(
    q, k_cache, v_cache, *, cache_seqlens=None, page_table=None, cu_seqlens_q=None,
    max_seqlen_q=None, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0,
):
    return _paged(
        q, k_cache, v_cache, cu_seqlens_q, max_seqlen_q, cache_seqlens, page_table,
        softmax_scale, causal, window_size, softcap,
    )


def unified_attention(
    q, k, v, out, cu_seqlens_q, max_seqlen_q, seqused_k, max_seqlen_k, softmax_scale, causal,
    window_size, block_table, softcap, q_descale, k_descale, v_descale,
):
    assert causal and q_descale is None
    out[:] = _paged(
        q, k, v, cu_seqlens_q, max_seqlen_q, seqused_k, block_table,
        softmax_scale, causal, window_size, softcap,
    )
# fmt: on


def get_num_sms():
    return 80


_AITER = "aiter.ops.triton"
LIBRARIES = {
    "nothing": {},
    "FlashAttention 2": {"flash_attn": flash_attn_varlen_func},
    "FlashAttention 3": {"flash_attn_interface": flash_attn_with_kvcache},
    "old AITER": {
        f"{_AITER}.utils.arch_info": get_num_sms,
        f"{_AITER}.unified_attention": unified_attention,
    },
    "middle AITER": {
        f"{_AITER}.utils.device_info": get_num_sms,
        f"{_AITER}.unified_attention": unified_attention,
    },
    "new AITER": {
        f"{_AITER}.utils.device_info": get_num_sms,
        f"{_AITER}.attention.unified_attention": unified_attention,
    },
}


def install(monkeypatch, functions):
    """Make these, by their modules' names, the only attention libraries that can be imported."""
    for name in ("flash_attn", "flash_attn_interface", "aiter"):
        monkeypatch.setitem(sys.modules, name, None)
    modules = {}
    for path, function in functions.items():
        parts = path.split(".")
        for name in (".".join(parts[: depth + 1]) for depth in range(len(parts))):
            module = modules.setdefault(name, ModuleType(name))
            module.__path__ = []
            monkeypatch.setitem(sys.modules, name, module)
        setattr(module, function.__name__, function)
