"""Checks that the chat templates in a folder get parsers that read their own calls back.

    python scripts/check_templates.py FOLDER [--backend xgrammar] [--verbose]

Each template renders calls with awkward values, which are not those that chose its parser. A call
must come back whole, at every cut of its text, and pass the constraints of `auto` and `required`
a token at a time. The exit status is 1 if any template gets a wrong parser, or if under 90% of
those that write calls pass.
"""

import argparse
import json
import sys
import tempfile
import time
from collections import Counter
from itertools import pairwise
from pathlib import Path

import tokenizers

from paceline.grammar.backends import BACKENDS
from paceline.grammar.markers import SpecialMarkers, spellings_of_specials
from paceline.grammar.vocabulary import Vocabulary
from paceline.messages import GrammarSpec
from paceline.text.reply import Reply, ReplyFormat, ReplyPlan
from paceline.text.reply.markup.layout import TAG
from paceline.text.reply.probing.authors import TemplateAuthor
from paceline.text.reply.probing.checkpoint import template_renderer
from paceline.text.reply.probing.layouts import Samples
from paceline.text.reply.reasoning import ReasoningStyle
from paceline.tokenizers import get_tokenizer

PLACE = {"city": {"type": "string"}, "floors": {"type": "array", "items": {"type": "integer"}}}
PROPERTIES = {
    "path": {"type": "string", "minLength": 1},
    "offset": {"type": "integer"},
    "ratio": {"type": "number"},
    "force": {"type": "boolean"},
    "mode": {"type": "string", "enum": ["1", "fast"]},
    "tags": {"type": "array", "items": {"type": "string"}},
    "place": {"type": "object", "properties": PLACE},
    "extra": {"type": "object"},
}
SCHEMAS = {
    "read_file": {"type": "object", "properties": PROPERTIES, "required": ["path"]},
    "get-time": {"type": "object", "properties": {}},
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "", "parameters": schema}}
    for name, schema in SCHEMAS.items()
]
NESTED = {"place": {"floors": [1, -2], "city": "Oslo"}, "extra": {"a": {"b": [True, 1.5, "c"]}}}
CASES = {
    "numbers": [("read_file", {"ratio": -1.5e-07, "force": False, "offset": 0, "path": "a"})],
    "no arguments": [("get-time", {})],
    "several": [("read_file", {"path": "a"}), ("get-time", {})],
    "nested": [("read_file", NESTED | {"tags": ["x", "7"], "path": "a"})],
    "like numbers": [("read_file", {"path": "007", "mode": "1"})],
    "like literals": [("read_file", {"path": "true", "tags": ["null", "[1]"]})],
    "line breaks": [("read_file", {"path": "\n  one\n\ntwo\n"})],
    "quotes": [("read_file", {"path": 'it\'s "C:\\new"', "tags": ["'", '"']})],
    "markup": [("read_file", {"path": "<b>{a: [1]}</b> <tool_call> &lt; )]"})],
    "non-ASCII": [("read_file", {"path": "é雨🙂", "tags": ["ß"]})],
}


def byte_tokenizer(folder: Path, template: str):
    """A token for each byte. As in a real model, the template's <|tags|> are special tokens."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, [])
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(False, use_regex=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    tags = [tag for tag in TAG.findall(template) if {"|", "\uff5c"} & set(tag) or tag[0] == "["]
    backend.add_special_tokens(["<s>", "</s>", *dict.fromkeys(tags)])
    backend.save(str(folder / "tokenizer.json"))
    config = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return get_tokenizer(folder)


def read(plan: ReplyPlan, prompt: str, text: str, cuts):
    parser, events = plan.parser(prompt), []
    for start, end in pairwise([0, *cuts, len(text)]):
        events += parser.feed(text[start:end])
    reply = Reply.of(events + parser.finish())
    return reply.reasoning, reply.content, [(call.name, call.arguments) for call in reply.calls]


def matchers(tokenizer, plans: list[ReplyPlan], backend: str):
    """For each plan, a function that says whether its constraint lets a model write a text."""
    vocabulary = Vocabulary(tokenizer, len(tokenizer), (tokenizer.eos_token_id,))
    library = BACKENDS[backend](vocabulary)

    def of(plan: ReplyPlan):
        fields = plan.constraint()
        source = json.dumps(json.loads(fields["structural_tag"]), ensure_ascii=False)
        grammar = GrammarSpec("structural_tag", source, fields.get("whitespace_pattern"))
        new_matcher = library.compile(grammar, library.translate(grammar))
        spellings = spellings_of_specials(vocabulary, source)

        def allows(text: str) -> bool:
            matcher = SpecialMarkers(new_matcher(), spellings, set())
            ids = tokenizer.encode(text, False)
            return (
                all(matcher.allowed() >> i & 1 and matcher.accept(i) for i in ids)
                and matcher.can_end()
            )

        return allows

    return list(map(of, plans))


def check(path: Path, backend: str, verbose=False, most_cuts=None) -> tuple[str, str]:
    """A verdict and notes. A text is read a character at a time, and in two at each cut."""
    source = path.read_text()
    with tempfile.TemporaryDirectory() as folder:
        tokenizer = byte_tokenizer(Path(folder), source)
    started = time.process_time()
    chosen = ReplyFormat.choose(tokenizer)
    notes = [f"{chosen.tool_parser}, {1000 * (time.process_time() - started):.0f} ms"]
    if verbose:
        notes += map(str, (chosen.reasoning, chosen.framing, chosen.thinking))
        notes += [str(chosen.markup)] * (chosen.tool_parser == "derived")
    author = TemplateAuthor(template_renderer(tokenizer, source), source)
    if not author.writes_calls:
        return "writes no call", "\n    ".join(notes)
    if chosen.markup is None:
        return "no parser", "\n    ".join(notes)
    samples = Samples(author, ReasoningStyle(chosen.reasoning, chosen.framing))
    plans = [ReplyPlan(chosen, TOOLS, choice) for choice in ("auto", "required")]
    constraints = matchers(tokenizer, plans, backend)
    prompt = chosen.reasoning.end if chosen.reasoning else ""
    faults = Counter()
    for case, calls in CASES.items():
        text = samples.write(*calls)
        if case == "several" and not all(name in text for name, _ in calls):
            continue  # the template takes one call at a time
        whole = read(plans[0], prompt, text, [])
        points = range(len(text) + 1)
        halves = list(zip(points))[:most_cuts]
        try:
            found = [(name, json.loads(arguments)) for name, arguments in whole[2]]
        except ValueError:
            found = []
        if found != calls or any(whole[:2]):
            fault = "misread" if found else "unread"
        elif any(read(plans[0], prompt, text, c) != whole for c in (*halves, points)):
            fault = "depends on cuts"
        elif not all(allows(text) for allows in constraints):
            fault = f"masked {[allows(text) for allows in constraints]}"
        else:
            continue
        faults[fault] += 1
        notes.append(f"{case}: {fault}" + f" {text!r} {whole}" * verbose)
    verdict = "wrong" if faults["misread"] else "partly" if faults.total() else "passes"
    return verdict, "\n    ".join(notes)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="holds .jinja files, at any depth")
    parser.add_argument("--match", default="*", help="a pattern for their names")
    parser.add_argument("--backend", default="guidance", choices=("guidance", "xgrammar"))
    parser.add_argument("--verbose", action="store_true")
    args = parser.parse_args()
    verdicts: Counter[str] = Counter()
    for path in sorted(args.folder.rglob(f"{args.match}.jinja")):
        verdict, notes = check(path, args.backend, args.verbose)
        verdicts[verdict] += 1
        print(f"{verdict:15}{path.stem}: {notes}")
    writers = verdicts.total() - verdicts["writes no call"]
    print(f"{verdicts['passes']} of {writers} templates that write calls pass: {dict(verdicts)}")
    return int(verdicts["wrong"] > 0 or verdicts["passes"] < 0.9 * writers)


if __name__ == "__main__":
    sys.exit(main())
