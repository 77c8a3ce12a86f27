"""The tools of a response, as those of a chat: namespaces are flattened, and found again."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal, NamedTuple

from msgspec import Meta, Struct
from msgspec.structs import replace

from paceline.server.constraints import Schema
from paceline.server.errors import ApiError
from paceline.server.tools import (
    PROGRAMMATIC,
    TOOL_FIELDS,
    Tool,
    function_tool,
    is_vendor_tool,
    named_choice,
    note_hidden_tool,
    read_as,
    refuse_forced,
)
from paceline.text.reply.tools import MAX_NAME_CHARS

SEARCH = "tool_search"  # the type and the name of the tool with which a client finds more tools
_DEFAULT_NAMESPACE = "functions"

# A response repeats its tools as they were sent, so they are parsed later.
_SCHEMA = {"required": ["type"], "properties": {"type": {"type": "string"}, **TOOL_FIELDS}}
ResponsesTool = Annotated[dict[str, Any], Meta(extra_json_schema=_SCHEMA)]


class ChosenTools(Struct, omit_defaults=True):
    """One tool, or with the type `allowed_tools` several."""

    type: str
    name: str | None = None
    namespace: str | None = None
    mode: Literal["auto", "required"] | None = None
    tools: "list[ChosenTools] | None" = None


ToolChoice = Literal["none", "auto", "required"] | ChosenTools


class _Tool(Struct):
    type: Literal["function", "custom", "namespace", "tool_search"]
    name: str
    description: str | None = None
    parameters: Schema | None = None
    strict: bool | None = None
    defer_loading: bool | None = None  # for the chat template
    allowed_callers: list[str] | None = None
    format: dict[str, Any] | None = None
    tools: "list[_Tool] | None" = None

    def for_chat(self, name: str) -> Tool:
        if self.type != "custom":
            flags = {"strict": self.strict, "defer_loading": self.defer_loading}
            return function_tool(name, self.description, self.parameters, **flags)
        has_grammar = self.format and self.format.get("type") == "grammar"
        form = {"type": "grammar", "grammar": self.format} if has_grammar else self.format
        custom = {"name": name, "description": self.description, "format": form}
        return {"type": "custom", "custom": custom}


class Origin(NamedTuple):
    """A tool as its caller knows it."""

    type: str
    name: str
    namespace: str | None = None


def flat_name(namespace: str | None, name: str) -> str:
    """Underscores are the one separator that every call format and template takes."""
    if not namespace or namespace == _DEFAULT_NAMESPACE:
        return name
    return f"{namespace.removesuffix('__')}__{name}"


class Toolbox:
    """`loaded` are the tools that items of the input brought. The latest of a name counts."""

    def __init__(self, listed: list[ResponsesTool], loaded: Iterable[ResponsesTool]) -> None:
        self._origins: dict[str, Origin] = {}
        # No tool can stay hidden until a search finds it if the vendor was to run that search.
        is_unsearched = any(tool.get("type") == SEARCH and not _is_search(tool) for tool in listed)
        own = list(self._read(listed, may_defer=not is_unsearched))
        later = dict(self._read(loaded, may_defer=False))
        self.tools = [later.pop(name, tool) for name, tool in own] + list(later.values())
        self._in_namespace = defaultdict[str | None, list[str]](list)
        self._with_name = defaultdict[str, list[str]](list)
        for name, origin in self._origins.items():
            self._in_namespace[origin.namespace].append(name)
            self._with_name[origin.name].append(name)

    def origin(self, name: str) -> Origin:
        return self._origins.get(name) or Origin("function", name)

    def chat_choice(self, choice: ToolChoice) -> str | dict[str, Any]:
        if isinstance(choice, str):
            return choice
        if choice.type == "allowed_tools":
            # An entry can stand for many tools, so one that is repeated is expanded only once.
            distinct = {
                (tool.type, flat_name(tool.namespace, tool.name or ""), not tool.namespace): tool
                for tool in choice.tools or ()
            }
            listed = [one for tool in distinct.values() for one in self._chosen(tool)]
            return {"type": choice.type, "allowed_tools": {"mode": choice.mode, "tools": listed}}
        first, *others = self._chosen(choice)
        if others:
            allowed = {"mode": "required", "tools": [first, *others]}
            return {"type": "allowed_tools", "allowed_tools": allowed}
        return refuse_forced(choice.type) if is_vendor_tool(first) else first

    def _chosen(self, choice: ChosenTools) -> list[dict[str, Any]]:
        """A name with no namespace means the top-level tool, or else that in each namespace."""
        if choice.type == SEARCH and SEARCH in self._origins:
            return [named_choice(SEARCH)]
        if choice.type not in ("function", "custom", "namespace"):
            return [{"type": choice.type}]
        exact = flat_name(choice.namespace, choice.name or "")
        if choice.type != "namespace" and (choice.namespace or exact in self._origins):
            return [named_choice(exact)]
        names = (self._in_namespace if choice.type == "namespace" else self._with_name).get(exact)
        return list(map(named_choice, names or [exact]))

    def _read(self, tools: Iterable[ResponsesTool], may_defer: bool) -> Iterator[tuple[str, Tool]]:
        for sent in tools:
            if is_vendor_tool(sent) and sent["type"] not in ("namespace", SEARCH):
                note_hidden_tool(sent["type"])
            elif sent.get("type") == SEARCH and not _is_search(sent):
                note_hidden_tool(SEARCH)
            else:
                tool = read_as(
                    _Tool, {"name": SEARCH} | sent if _is_search(sent) else sent, "tools"
                )
                for namespace, member in _members(tool):
                    name = flat_name(namespace, member.name)
                    self._origins[name] = Origin(member.type, member.name, namespace)
                    member.defer_loading = member.defer_loading if may_defer else None
                    yield name, member.for_chat(name)


def _is_search(tool: ResponsesTool) -> bool:
    return tool.get("type") == SEARCH and tool.get("execution") == "client"


def _members(tool: _Tool) -> Iterator[tuple[str | None, _Tool]]:
    """A namespace's description goes before that of its first tool."""
    namespace = tool.name if tool.type == "namespace" else None
    if namespace and len(namespace) > MAX_NAME_CHARS:  # each member's name repeats it
        problem = f"A namespace's name is over the limit of {MAX_NAME_CHARS} characters"
        raise ApiError(400, f"{problem}. Shorten it.", "tools")
    about = namespace and tool.description and f"About {namespace}: {tool.description}"
    for member in (tool.tools or ()) if tool.type == "namespace" else [tool]:
        if member.allowed_callers and "direct" not in member.allowed_callers:
            note_hidden_tool(PROGRAMMATIC)
            continue
        description = "\n\n".join(filter(None, (about, member.description)))
        yield namespace, replace(member, description=description)
        about = None
