"""Splitting a model's reply into reasoning, content and tool calls, and constraining the calls."""

from paceline.text.reply.events import (
    CallArguments,
    CallStart,
    Content,
    Event,
    Reasoning,
    Reply,
    ToolCall,
)
from paceline.text.reply.format import ReplyFormat
from paceline.text.reply.markup.catalog import TOOL_PARSERS
from paceline.text.reply.parser import ReplyParser
from paceline.text.reply.plan import ReplyPlan
from paceline.text.reply.reasoning import REASONING_PARSERS, ReasoningMarkers, ReasoningState

__all__ = [
    "REASONING_PARSERS",
    "TOOL_PARSERS",
    "CallArguments",
    "CallStart",
    "Content",
    "Event",
    "Reasoning",
    "ReasoningMarkers",
    "ReasoningState",
    "Reply",
    "ReplyFormat",
    "ReplyParser",
    "ReplyPlan",
    "ToolCall",
]
