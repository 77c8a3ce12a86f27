"""The LoRA adapters that a server offers as models."""

import itertools
from collections.abc import Callable, Sequence

from paceline.api.async_llm import AsyncLLM
from paceline.lora.request import LoRARequest
from paceline.server import limits
from paceline.server.errors import ApiError


class ServedAdapters:
    def __init__(self, engine: AsyncLLM, base_names: Sequence[str]) -> None:
        self._engine = engine
        self._base_names = base_names
        self.is_taken: Callable[[str], bool] = lambda name: False  # by another model of the server
        self._ids = itertools.count(1)
        self.by_name: dict[str, LoRARequest] = {}
        self._owners: dict[str, str | None] = {}  # by name, the tenant that loaded it

    async def load(
        self, name: str, path: str, *, replace: bool = False, tenant: str | None = None
    ) -> None:
        """If the adapter is refused, one that it would have replaced stays."""
        self._check_name(name, replace, tenant)
        request = LoRARequest(name, next(self._ids), path)
        await self._engine.add_lora(request)
        try:
            self._check_name(name, replace, tenant)  # another load may have finished meanwhile
        except ApiError:
            await self._engine.remove_lora(request.lora_int_id)
            raise
        old, self.by_name[name] = self.by_name.get(name), request
        self._owners.setdefault(name, tenant)
        if old is not None:
            await self._engine.remove_lora(old.lora_int_id)

    async def unload(self, name: str, tenant: str | None) -> None:
        self._check_owner(name, tenant)
        del self._owners[name]
        await self._engine.remove_lora(self.by_name.pop(name).lora_int_id)

    def _check_owner(self, name: str, tenant: str | None) -> None:
        """Every tenant may use an adapter. One that the options named has no owner."""
        if self._owners.get(name) not in (None, tenant):
            message = f"The adapter `{name}` was loaded with another API key, so it is not yours."
            raise ApiError(403, message, "lora_name")

    def _check_name(self, name: str, replace: bool, tenant: str | None) -> None:
        self._check_owner(name, tenant)
        if name in self._base_names:
            problem = f"`{name}` is the base model's name. Give the adapter another."
        elif self.is_taken(name):
            problem = f"`{name}` names another model, or one of its adapters. Choose another name."
        elif name in self.by_name and not replace:
            problem = f"An adapter named `{name}` is loaded. Unload it, or set `load_inplace`."
        elif name not in self.by_name and len(self.by_name) >= limits.MAX_ADAPTERS:
            problem = f"{limits.MAX_ADAPTERS} adapters are loaded, which is the limit. Unload one."
        else:
            return
        raise ApiError(400, problem, "lora_name")
