"""An emulated Ascend NPU, in place of torch_npu and CANN.

It takes over PyTorch's spare device type for good, so it runs in processes of its own. Tensors on
`npu` are computed by the CPU, and a call is refused where the real stack would refuse or stall:

- `wheel` reads torch_npu's op schemas, shape functions, signatures and list of ATen kernels.
- `kernels` and `exchange` compute its custom ops, within the limits that its documents give.
- `device` runs ops, counts the host's waits, and records graphs.
- `runtime` is `torch.npu`.

Speed, and the rounding of the real kernels, are not emulated.
"""

import os
import sys
from pathlib import Path

WHEEL = Path(sys.prefix) / "torch-npu"  # where `make test` unpacks it
CODES = {"310P": 202, "A2": 223, "A3": 253, "A5": 260, "A6": 270}


def environment(family="A2"):
    """For a process in which torch_npu is the emulator."""
    here = Path(__file__).parent
    paths = here / "path", here.parents[2], here.parents[2] / "src"
    inherited = {name: value for name, value in os.environ.items() if name != "SOC_VERSION"}
    return inherited | {
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
        "EMULATED_SOC_CODE": str(CODES[family]),
        "OMP_NUM_THREADS": "1",
    }
