"""With this folder on the path, `import torch_npu` starts the emulator in the folder above."""

from tests.support.npu import runtime, wheel

__version__ = f"{wheel.VERSION} (emulated)"
npu = runtime.install()
npu_fusion_attention = None  # transformers imports it, for an attention that no test asks for
