"""Which Triton kernels there are, read from their source so that none can be forgotten."""

import ast
from pathlib import Path

import paceline

# Each is behind a field of `Chip`.
HOPPER_ONLY = {"round_to_bytes", "pipelined_attention", "pipelined_matmul", "gather_pairs"}


def kernel_names():
    """The jitted functions that no other one calls."""
    folder = Path(paceline.__file__).parent / "platforms/gpu/kernels"
    nodes = [node for path in folder.glob("*.py") for node in ast.walk(ast.parse(path.read_text()))]
    functions = [node for node in nodes if isinstance(node, ast.FunctionDef)]
    jitted = {f.name for f in functions if any(".jit" in ast.unparse(d) for d in f.decorator_list)}
    called = {ast.unparse(node.func) for node in nodes if isinstance(node, ast.Call)}
    return {name for name in jitted - called if not name.startswith("_")}
