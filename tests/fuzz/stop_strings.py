"""Detokenizing and stop strings: a sample's text is the plain rule's, however it is streamed."""

from codecs import getincrementaldecoder
from types import SimpleNamespace

from paceline.messages import EngineRequest, RequestUpdate, SamplingSpec
from paceline.requests.sample import Sample
from paceline.sampling_params import RequestOutputKind, SamplingParams
from paceline.text.pieces import Pieces

_WORDS = "a", "b", "ab", "aab", " ", "\n", "é", "🙂", "\ufffd"
_PIECES = [word.encode() for word in _WORDS] + [b"", b"\xc3", b"\xa9", b"\xf0\x9f", b"\x99\x82a"]
_PIECES += [b"a\xc3", b"\xff"]
_TOKENIZER = SimpleNamespace(pieces=Pieces(_PIECES.__getitem__, {}))
_REQUEST = EngineRequest(
    request_id="0", prompt_token_ids=[0], sampling=SamplingSpec(seed=0, max_tokens=99)
)


def check(choices):
    tokens = choices.some(lambda: choices.below(len(_PIECES)), 24, least=1)
    params = SamplingParams(
        stop=choices.some(lambda: choices.text(_WORDS, 3, least=1), 3),
        include_stop_str_in_output=choices.one_in(2),
        min_tokens=choices.pick((0, 0, 1, 5)),
        max_tokens=99,
        output_kind=choices.pick((RequestOutputKind.DELTA, RequestOutputKind.CUMULATIVE)),
    )
    ending = choices.pick(("length", "stop"))
    sample, outputs = Sample(0, _REQUEST, params, _TOKENIZER), []
    steps = [step for step in choices.cut(tokens) if step]
    for count, step in enumerate(steps, 1):
        sample.add(RequestUpdate("0", step, ending if count == len(steps) else None))
        if sample.finish_reason or choices.one_in(2):
            outputs.append(sample.take())
        if sample.finish_reason:
            break

    text, count, matches = _plainly(tokens, params, ending)
    case, texts = (tokens, params.stop, outputs), [output.text for output in outputs]
    if params.output_kind is RequestOutputKind.DELTA:
        assert "".join(texts) == text, case
        assert [token for output in outputs for token in output.token_ids] == tokens[:count], case
    else:
        assert texts[-1] == text and all(map(text.startswith, texts)), case
        assert outputs[-1].token_ids == tokens[:count], case
    assert outputs[-1].finish_reason == ("stop" if matches else ending), case
    assert outputs[-1].stop_reason == (matches[0] if matches else None), case
    return "stopped" if matches else "ran out"


def _plainly(tokens, params, ending):
    """The text, the number of tokens, and the stop strings that end at the cut."""
    include, decoder = params.include_stop_str_in_output, getincrementaldecoder("utf-8")("replace")
    text, spoken = "", tokens[:-1] if ending == "stop" and not include else tokens
    for count, token in enumerate(spoken, 1):
        for character in decoder.decode(_PIECES[token]):
            text += character
            matches = [stop for stop in params.stop or () if text.endswith(stop)]
            if matches and count > params.min_tokens:
                return text if include else text.removesuffix(matches[0]), count, matches
    return text + decoder.decode(b"", True), len(tokens), []
