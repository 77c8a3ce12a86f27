"""What torch_npu's own files say. They are read and never imported: that would need CANN."""

import ast
import functools
import importlib.metadata
import inspect
import math
import re
from unittest import mock

import torch
import yaml

from tests.support.npu import WHEEL

_ROOT = WHEEL / "torch_npu"
VERSION = next(importlib.metadata.distributions(path=[str(WHEEL)])).version

with open(_ROOT / "csrc/aten/npu_native_functions_by_codegen.yaml") as _file:
    _OPS = yaml.load(_file, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
SCHEMAS = {entry["func"].split("(")[0]: entry["func"] for entry in _OPS["custom"]}
ATEN_KERNELS = {
    re.split(r"[.(]", entry if isinstance(entry, str) else entry["func"])[0]
    for entry in _OPS["supported"]
}


def soc_codes():
    """The chips' names and codes, from the C++ enum."""
    header = (_ROOT / "include/torch_npu/csrc/core/npu/NpuVariables.h").read_text()
    codes, code = {}, 0
    for name, given in re.findall(r"^\s*(Ascend\w+)(?: = (\d+))?", header, re.MULTILINE):
        codes[name] = code = int(given) if given else code + 1
    return codes


def shape_functions(get_soc_version):
    """Its Meta kernels by op name. They check arguments, and give results' shapes and types."""
    found = {}

    def impl(library, name):
        return lambda function: found.setdefault(name, function)

    scope = dict.fromkeys(["torch_npu", "ErrCode", "Library", "warnings"], mock.MagicMock())
    scope |= {"torch": torch, "math": math, "impl": impl, "ops_error": lambda code: ""}
    scope |= {"get_soc_version": get_soc_version}
    path = _ROOT / "op_plugin/meta/_meta_registrations.py"
    module = ast.parse(path.read_text())
    module.body = [node for node in module.body if isinstance(node, ast.FunctionDef | ast.Assign)]
    exec(compile(module, str(path), "exec"), scope)
    return found


@functools.cache
def _definitions():
    files = "__init__", "_backends", "graphs", "memory", "npu_config", "random", "streams", "utils"
    trees = [ast.parse((_ROOT / "npu" / f"{name}.py").read_text()) for name in files]
    return {node.name: node for tree in trees for node in tree.body if hasattr(node, "name")}


def check_signature(function):
    """A function or method of `torch.npu` must exist there, and begin with these parameters."""
    owner, _, method = function.__qualname__.partition(".")
    node = _definitions()[owner]
    if isinstance(node, ast.ClassDef):
        wanted = ("__init__", "__new__") if method in ("", "__init__") else (method,)
        members = [member for member in node.body if getattr(member, "name", None) in wanted]
        node = max(members, key=lambda member: len(member.args.args))
    theirs = [arg.arg for arg in node.args.args if arg.arg not in ("self", "cls")]
    ours = [name for name in inspect.signature(function).parameters if name != "self"]
    assert ours == theirs[: len(ours)], f"{function.__qualname__} takes {theirs}, not {ours}"
