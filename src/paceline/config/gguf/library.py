"""The modules of the gguf library that describe and decode tensors, without the rest of it.

The package's own start-up also imports what its converters use. With mistral-common installed,
that takes longer than loading a small model. So these are imported under a bare package, which is
then forgotten, and a later `import gguf` finds things as usual.
"""

import sys
from importlib.util import find_spec, module_from_spec

_is_bare = "gguf" not in sys.modules
if _is_bare and (_spec := find_spec("gguf")):
    sys.modules["gguf"] = module_from_spec(_spec)
try:
    from gguf.constants import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFValueType
    from gguf.quants import dequantize
finally:
    for _name in [name for name in [*sys.modules] if _is_bare and name.split(".")[0] == "gguf"]:
        del sys.modules[_name]

__all__ = ["GGML_QUANT_SIZES", "GGMLQuantizationType", "GGUFValueType", "dequantize"]
