"""The layout of packed tensors, and what a trainer may say of a transfer."""

import ctypes
import pickle
import random

import pytest
import torch

from paceline.exceptions import ValidationError
from paceline.transfer.groups import read_nccl_id
from paceline.transfer.info import read_init_info, read_update_info
from paceline.transfer.packing import TensorSpec, Unpacker, pack

CPU = torch.device("cpu")


class NcclId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_byte * 128),)


def test_the_layout_is_aligned_and_cut_as_vllms():
    tensors = [torch.full((size,), size, dtype=torch.uint8) for size in (3, 40, 9, 17)]
    chunks = [chunk.tolist() for chunk in (one.clone() for one in pack(tensors, 47, CPU))]
    assert list(map(len, chunks)) == [32, 24, 32, 1]
    assert (chunks[0][:3], chunks[0][16:], chunks[1]) == ([3] * 3, [40] * 16, [40] * 24)
    assert (chunks[2][:9], chunks[2][16:], chunks[3]) == ([9] * 9, [17] * 16, [17])


@pytest.mark.parametrize("seed", range(20))
def test_unpacking_undoes_packing(seed):
    rng = random.Random(seed)
    types = [torch.uint8, torch.bfloat16, torch.float32, torch.float8_e4m3fn]
    shapes = ([rng.randint(1, 9) for _ in range(rng.randint(0, 3))] for _ in range(12))
    tensors = [(9 * torch.rand(shape)).to(rng.choice(types)).transpose(0, -1) for shape in shapes]
    capacity, received = rng.randint(16, 400), {}
    unpacker = Unpacker(capacity)
    unpacker.expect(TensorSpec(str(i), one.shape, one.dtype) for i, one in enumerate(tensors))
    for chunk in pack(tensors, capacity, CPU):
        assert len(chunk) == unpacker.next_size()
        received |= {name: one.float().tolist() for name, one in unpacker.unpack(chunk)}
    assert unpacker.is_done and [*received.values()] == [one.float().tolist() for one in tensors]


def test_a_pickled_nccl_id_is_read_without_running_it():
    class Hostile:
        def __reduce__(self):
            return pytest.fail, ("it was unpickled",)

    unique_id = bytes(range(128))
    assert read_nccl_id(pickle.dumps(NcclId.from_buffer_copy(unique_id))) == unique_id
    with pytest.raises(ValueError, match="no NCCL id"):
        read_nccl_id(pickle.dumps(Hostile()))


def handle(counter_file):
    """As `reduce_tensor` gives it."""
    storage = b"memory", 64, 512, False, counter_file, 3, b"event", True
    arguments = torch.Tensor, (2, 2), (2, 1), 4, torch.TypedStorage, torch.float32, 0, *storage
    return {"names": ["a"], "dtype_names": ["float32"], "shapes": [[2, 2]]} | {
        "ipc_handles": [{"gpu": arguments}]
    }


def test_ipc_handles_become_plain_data():
    [handles] = read_update_info(handle(b"/torch_1_22_3")).ipc_handles
    one = handles["gpu"]
    assert (one.stride, one.offset, one.storage_bytes, one.storage_offset) == ([2, 1], 4, 64, 512)
    assert (one.memory, one.counter_offset, one.event) == (b"memory", 3, b"event")


@pytest.mark.parametrize(
    ("info", "message"),
    [
        ({"ipc_handles_pickled": "gAQu"}, "pickle can run code"),
        ({"names": ["a"], "shapes": [[1]]}, "an item for each"),
        ({"names": ["a"], "dtype_names": ["float32"], "shapes": [[-1]]}, "shapes"),
        (handle(b"/another_program"), "not one of PyTorch's"),
        ([], "a dict"),
    ],
)
def test_bad_update_info(info, message):
    with pytest.raises(ValidationError, match=message):
        read_update_info(info)


@pytest.mark.parametrize(
    ("info", "message"),
    [
        ({"master_address": "127.0.0.1", "world_size": 3}, "needs master_address and master_port"),
        ({"master_address": "127.0.0.1", "master_port": 1, "world_size": 2}, "2 more"),
        ({"nccl_unique_id_b64": "AAAA", "world_size": 3}, "128 bytes"),
    ],
)
def test_bad_init_info(info, message):
    with pytest.raises(ValidationError, match=message):
        read_init_info(info, "nccl", num_workers=2)
