"""GPUs that are not here, for Triton to compile for."""

from triton.backends.compiler import GPUTarget

from paceline.platforms.gpu.launcher import Chip

# The shared memory that one program may use is from the CUDA programming guide.
_NEWER = {"dependent_launch": True, "copies_tiles": True, "multiplies_bytes": True}
CHIPS = {
    "sm_80": Chip(108, 163 * 1024, dependent_launch=False),  # A100
    "sm_86": Chip(82, 99 * 1024, dependent_launch=False),  # RTX 3090
    "sm_89": Chip(128, 99 * 1024, dependent_launch=False),  # RTX 4090
    "sm_90": Chip(132, 227 * 1024, **_NEWER, has_gluon=True),  # H100
    "sm_100": Chip(148, 227 * 1024, **_NEWER),  # B200
    "sm_120": Chip(170, 99 * 1024, **_NEWER),  # RTX 5090
    "gfx942": Chip(304, 64 * 1024, dependent_launch=False),  # MI300X
}
WITHOUT_FP8 = {"sm_80", "sm_86"}


class AbsentDriver:
    def __init__(self, target):
        is_amd = target.startswith("gfx")
        self.target = GPUTarget(*("hip", target, 64) if is_amd else ("cuda", int(target[3:]), 32))

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return self.target
