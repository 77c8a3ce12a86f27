"""paceline: an LLM inference and serving engine with vLLM's interfaces."""

from importlib import import_module
from typing import TYPE_CHECKING

from paceline.compat.import_paths import install_aliases
from paceline.console.log import configure_logging
from paceline.version import __version__ as __version__

if TYPE_CHECKING:
    from paceline.exports import *  # noqa: F403
else:
    # The exports load on first use, so that `import paceline` and `paceline --help` are quick.
    def __getattr__(name):
        if name == "__all__":
            return [key for key in dir(import_module("paceline.exports")) if key[0].isupper()]
        # Python also asks here for a submodule, in lower case, before it imports one.
        if name[:1].isupper() and hasattr(exports := import_module("paceline.exports"), name):
            return getattr(exports, name)
        raise AttributeError(f"module 'paceline' has no attribute {name!r}")

    def __dir__():
        return sorted({*globals(), *__getattr__("__all__")})


configure_logging()
install_aliases()
