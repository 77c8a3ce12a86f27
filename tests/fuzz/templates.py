"""Probing: no template makes it raise, and a format that it accepts reads that template's calls."""

import json

from paceline.exceptions import ValidationError
from paceline.messages import GrammarSpec
from paceline.text.reply import ReplyFormat, ReplyPlan
from paceline.text.reply.probing.authors import TemplateAuthor
from paceline.text.reply.probing.checkpoint import probe, template_renderer
from paceline.text.reply.probing.layouts import Samples
from paceline.text.template import ChatRenderer
from tests.fuzz.matching import accepts, compiled
from tests.text.replies import TOOLS
from tests.text.templates import BARE, JSON, NAME, chat_template, each_parameter

_TAGS = ("<|a|>", "<|b|>", "<|c|>", "<d>", "</d>", "[EF]", "<|over|>", "<g ", " h:", "```")
_MARKUP = (*_TAGS, *_TAGS, *' \n,;="[]()>', "{{ t.id }}", "{{ loop.index }}")
_CALL = ("save", {"count": -7, "text": "two words", "tags": ["b"], "force": False})


class _Tokenizer:
    def __init__(self):
        self._renderer = ChatRenderer()

    def render(self, source, messages, opens_reply, continues, variables):
        given = variables | {"add_generation_prompt": opens_reply}
        return self._renderer.render(source, messages, given, continues)


def check(choices):
    def markup(least=0):
        return "".join(choices.some(lambda: choices.pick(_MARKUP), 2, least))

    def outside():
        return "".join(choices.some(lambda: choices.pick(_TAGS + tuple("[],\n")), 2))

    value = choices.pick((BARE, BARE, "{{ v | tojson }}", "{{ v }}"))
    parameters = each_parameter(f"{markup()}{{{{ k }}}}{markup(1)}{value}{markup()}", markup())
    body = choices.pick(
        (f"{NAME}{markup()}{JSON}", "{{ c | tojson }}", f"{NAME}{markup()}{parameters}", markup())
    )
    thought = f"{outside()}{{{{ m.reasoning_content }}}}{outside()}" * choices.one_in(3)
    answer = f"{outside() * choices.one_in(4)}{{{{ m.content }}}}"
    parts = f"{markup()}{body}{markup()}", outside(), outside(), outside(), thought, answer
    source, tokenizer = chat_template(*parts, outside() * choices.one_in(4)), _Tokenizer()
    render = template_renderer(tokenizer, source)
    style, calls = probe(render, source, None, ())
    if calls is None:
        return "no parser"
    chosen = ReplyFormat(style.markers, *calls, framing=style.framing)
    text = Samples(TemplateAuthor(render, source), style).write(_CALL)
    plan = ReplyPlan(chosen, TOOLS)
    reply = plan.parser(chosen.reasoning.end if chosen.reasoning else "").parse(text)
    assert [(call.name, json.loads(call.arguments)) for call in reply.calls] == [_CALL], source
    for each in plan, ReplyPlan(chosen, TOOLS, "required"):
        try:
            source_of_tag = each.constraint()["structural_tag"]
        except ValidationError:
            return "refused"
        assert accepts(compiled(GrammarSpec("structural_tag", source_of_tag))(), text), (
            source,
            text,
        )
    return "derived"
