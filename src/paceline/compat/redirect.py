"""Makes `import vllm` give paceline, for programs and libraries that are not to be edited."""

import sys
from collections.abc import Iterator, Sequence
from functools import wraps
from importlib import import_module, metadata, util
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

VLLM_VERSION = "0.35.0"  # libraries choose their calls by it
_TRL_CLIENT = "trl.generation.vllm_client"


def redirect_vllm() -> None:
    """Call it before anything imports vLLM. It lasts for this process, and not its children."""
    if not any(isinstance(finder, _Redirect) for finder in sys.meta_path):
        if "vllm" in sys.modules:
            raise ImportError("vllm has been imported already. Call redirect_vllm before that.")
        sys.meta_path.insert(0, _Redirect())


class _Redirect:
    """Each of vLLM's modules is a stand-in, which hands out the names of paceline's."""

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: object = None
    ) -> ModuleSpec | None:
        if name == _TRL_CLIENT and (spec := PathFinder.find_spec(name, path)):
            spec.loader = _TrlClientLoader(spec.loader)  # type: ignore[assignment]
            return spec
        if name.partition(".")[0] != "vllm":
            return None
        try:
            found = util.find_spec(our_name(name))
        except ModuleNotFoundError:
            found = None
        if found is None:
            raise ModuleNotFoundError(f"paceline stands in for vLLM, and has no {name}.", name=name)
        return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        ours = import_module(our_name(module.__name__))

        def find(name: str) -> Any:
            if isinstance(found := getattr(ours, name), ModuleType):  # it needs a stand-in too
                raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
            return found

        vars(module).update(__getattr__=find)
        if module.__name__ == "vllm":
            vars(module).update(__version__=VLLM_VERSION)

    def find_distributions(self, context: Any = None) -> Iterator[metadata.Distribution]:
        if getattr(context, "name", None) == "vllm":
            yield _Distribution()


class _Distribution(metadata.Distribution):
    def read_text(self, filename: str) -> str | None:
        return f"Name: vllm\nVersion: {VLLM_VERSION}\n" if filename == "METADATA" else None

    def locate_file(self, path: Any) -> Any:
        raise FileNotFoundError(path)


class _TrlClientLoader:
    """TRL refuses to send weights from a CPU, since NCCL cannot. Here gloo does, so it may."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._loader.exec_module(module)
        original = module.VLLMClient.init_communicator

        @wraps(original)
        def init_communicator(client: Any, device: Any = 0) -> Any:
            # With no index, TRL only looks at the device's type.
            return original(client, "cuda" if str(device).startswith("cpu") else device)

        module.VLLMClient.init_communicator = init_communicator


def our_name(name: str) -> str:
    """The module that stands in for one of vLLM's. Any other name is returned as it is."""
    package, dot, rest = name.partition(".")
    return f"paceline{dot}{rest}" if package == "vllm" else name
