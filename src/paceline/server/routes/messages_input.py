"""The blocks and tools of a request for a message, and the conversation that they stand for."""

from collections.abc import Iterator
from typing import Any, Literal

from msgspec import Struct
from msgspec.json import encode

from paceline.server.constraints import Schema
from paceline.server.errors import ApiError
from paceline.server.fields import Effort
from paceline.server.tools import (
    PROGRAMMATIC,
    Tool,
    ToolName,
    function_tool,
    note_hidden_tool,
    placeholder_for,
    read_as,
    tool_call,
)
from paceline.server.turn import Message, Parts, content_of, image_part

# Claude Code opens its system prompt with a line that is for Anthropic's servers, not the model.
# It changes with each request, and so would leave no prefix to be cached.
_BILLING_HEADER = "x-anthropic-billing-header:"
_CALLS = ("tool_use", "server_tool_use", "mcp_tool_use")
# Blocks that say nothing to the model.
_SILENT = ("redacted_thinking", "fallback", "mcp_tool_listing", "tool_addition", "tool_removal")


class InputTool(Struct):
    """A function has `name`, and no `type` but "custom". Other types are the vendor's own."""

    name: ToolName | None = None
    type: str | None = None
    description: str | None = None
    input_schema: Schema | None = None
    input_examples: list[dict[str, Any]] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None  # for the chat template
    allowed_callers: list[str] | None = None

    @property
    def is_vendor_tool(self) -> bool:
        return self.type not in (None, "custom") and self.input_schema is None

    def for_chat(self, may_defer: bool) -> Tool:
        if self.name is None or self.type not in (None, "custom"):
            problem = "A tool that has an `input_schema` needs a `name`, and no `type` but 'custom'"
            raise ApiError(400, f"{problem}. Correct `tools`.", "tools")
        examples = [f"Example: {encode(one).decode()}" for one in self.input_examples or ()]
        description = "\n".join(filter(None, (self.description, *examples)))
        flags = {"strict": self.strict, "defer_loading": self.defer_loading if may_defer else None}
        return function_tool(self.name, description, self.input_schema, **flags)


class ToolChange(Struct):
    name: str | None = None
    definition: InputTool | None = None


class Block(Struct):
    """Which fields it needs depends on its `type`."""

    type: str
    text: str | None = None
    thinking: str | None = None  # nothing is signed, so its signature is not checked
    # Of calls and results.
    id: str | None = None
    name: str | None = None
    input: dict[str, Any] | None = None
    tool_use_id: str | None = None
    content: str | dict[str, Any] | list[dict[str, Any]] | None = None
    is_error: bool | None = None
    # Of images, documents and search results.
    source: str | dict[str, Any] | None = None
    title: str | None = None
    context: str | None = None
    # Of a reference to a tool, and of a change of the tools.
    tool_name: str | None = None
    tool: ToolChange | None = None
    tool_changes: "list[Block] | None" = None

    def need(self, field: str) -> Any:
        if (value := getattr(self, field)) is None:
            raise ApiError(400, f"A `{self.type}` block needs `{field}`.", "messages")
        return value


class TurnSettings(Struct):
    effort: Effort | None = None


class InputMessage(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[Block] = ""
    clear_at: Literal["next_user_message", "never"] | None = None  # of a system message
    output_config: TurnSettings | None = None  # the same

    def blocks(self) -> list[Block]:
        return [Block("text", self.content)] if isinstance(self.content, str) else self.content


class Conversation:
    """Reads the messages in order, since they can change the tools too."""

    def __init__(
        self, system: str | list[Block] | None, messages: list[InputMessage], tools: list[InputTool]
    ) -> None:
        self.messages: list[Message] = []
        self._listed = tools
        self._added: dict[str | None, InputTool] = {}
        self._removed: set[str | None] = set()
        self._loaded: set[str | None] = set()  # names that a block has referred to
        self._add_system(InputMessage("system", system or "").blocks())
        last_question = max((i for i, m in enumerate(messages) if m.role == "user"), default=0)
        for index, message in enumerate(messages):
            is_cleared = message.clear_at == "next_user_message" and index < last_question
            said = list(self._read(message))
            if message.role != "system" or (said[0]["content"] and not is_cleared):
                self.messages += said

    def tools(self) -> list[Tool]:
        # No tool can stay hidden until a search finds it if the vendor was to run that search.
        is_unsearched = any((tool.type or "").startswith("tool_search") for tool in self._listed)
        kept = []
        listed = (tool for tool in self._listed if tool.name not in self._added)
        for tool in (*listed, *self._added.values()):
            if tool.is_vendor_tool:
                note_hidden_tool(tool.type or "")
            elif tool.allowed_callers and "direct" not in tool.allowed_callers:
                note_hidden_tool(PROGRAMMATIC)
            elif tool.name is None or tool.name not in self._removed:
                kept.append(tool.for_chat(not is_unsearched and tool.name not in self._loaded))
        return kept

    def _add_system(self, blocks: list[Block]) -> None:
        texts = list(map(self._words, blocks))
        if texts and texts[0].startswith(_BILLING_HEADER):
            rest = texts[0].partition("\n")[2].lstrip("\n")
            texts[:1] = [rest] if rest else []
        if any(texts):
            self.messages.append(Message(role="system", content="\n".join(texts)))

    def _read(self, message: InputMessage) -> Iterator[Message]:
        """A user's results go ahead of the rest. Those of the vendor's tools split a reply."""
        rest: list[Block] = []
        has_results = False
        for block in message.blocks():
            for change in block.tool_changes or [block]:
                self._change_tools(change)
            if not block.type.endswith("tool_result") or message.role == "system":
                rest.append(block)
                continue
            if message.role == "assistant" and rest:
                yield self._joined(message.role, rest)
                rest = []
            has_results = True
            parts = self._result(block) or [""]
            if block.is_error:
                first = parts[0]
                parts[:1] = [f"Error: {first}"] if isinstance(first, str) else ["Error:", first]
            call_id = block.need("tool_use_id")
            yield Message(role="tool", tool_call_id=call_id, content=content_of(parts))
        if rest or not has_results:
            yield self._joined(message.role, rest)

    def _change_tools(self, block: Block) -> None:
        if block.type in ("tool_addition", "tool_removal"):
            change: ToolChange = block.need("tool")
            name = change.definition.name if change.definition else change.name
            if change.definition:
                self._added[name] = change.definition
            self._loaded.add(name)
            (self._removed.add if block.type == "tool_removal" else self._removed.discard)(name)

    def _joined(self, role: str, blocks: list[Block]) -> Message:
        parts, thoughts, calls = Parts(), [], []
        for block in blocks:
            if block.type == "thinking":
                thoughts.append(block.need("thinking"))
            elif block.type in _CALLS:
                calls.append(tool_call(block.need("id"), block.need("name"), block.need("input")))
            elif block.type == "image":
                if (url := _image_url(block)) is None:
                    problem = "An `image` block needs a `source` of type 'base64' or 'url'"
                    raise ApiError(400, f"{problem}, since the server keeps no files.", "messages")
                parts.append(image_part(url))
            elif block.type not in _SILENT:
                parts.append(self._words(block))
        message = Message(role=role, content=content_of(parts))
        if thoughts:
            message["reasoning"] = "\n".join(thoughts)
        if calls:
            message["tool_calls"] = calls
        return message

    def _result(self, block: Block) -> Parts:
        if not isinstance(block.content, dict | list):
            return [block.content or ""]
        if block.type not in ("tool_result", "mcp_tool_result"):
            return [encode(_readable(block.content)).decode()]
        parts = Parts()
        for sent in block.content if isinstance(block.content, list) else [block.content]:
            part = read_as(Block, sent, "messages")
            if part.type == "browser_state":
                parts.append(encode(sent).decode())
            elif part.type == "image" and (url := _image_url(part)):
                parts.append(image_part(url, is_result=True))
            elif part.type in ("image", "document") and _document_text(part) is None:
                parts.append(placeholder_for(part.type))
            else:
                parts.append(self._words(part))
        return parts

    def _words(self, block: Block) -> str:
        match block.type:
            case "text":
                return str(block.need("text"))
            case "tool_reference":
                self._loaded.add(name := block.need("tool_name"))
                return f"The tool {name} can now be called."
            case "compaction":
                return block.content if isinstance(block.content, str) else ""
            case "container_upload":
                return "[A file was uploaded to a container that is not available.]"
            case "document" | "search_result" if (text := _document_text(block)) is not None:
                source = block.source if isinstance(block.source, str) else None
                return "\n".join(filter(None, (block.title, source, block.context, text)))
        problem = f"`messages` has a block of type {block.type!r}, where paceline reads only text"
        raise ApiError(400, f"{problem}. Leave it out.", "messages")


def _image_url(block: Block) -> str | None:
    match block.source:
        case {"type": "base64", "data": str(data)}:
            return f"data:;base64,{data}"  # the file itself tells its format
        case {"type": "url", "url": str(url)}:
            return url
    return None


def _document_text(block: Block) -> str | None:
    """None unless it is all text."""
    source = block.source if isinstance(block.source, dict) else {"content": block.content}
    content = source.get("data") if source.get("type") == "text" else source.get("content")
    if isinstance(content, list):
        texts = [part.get("text") if isinstance(part, dict) else None for part in content]
        return "\n".join(map(str, texts)) if all(isinstance(t, str) for t in texts) else None
    return content if isinstance(content, str) else None


def _readable(value: Any) -> Any:
    """A result of the vendor's tools, without what is encrypted or is not text."""
    if isinstance(value, list):
        return list(map(_readable, value))
    if not isinstance(value, dict):
        return value
    if value.get("type") == "base64":
        return placeholder_for("base64")
    return {key: _readable(item) for key, item in value.items() if not key.startswith("encrypted")}
