"""Items find their places in any template's text, whatever the user types."""

import pytest

from paceline.engine.router import Router
from paceline.exceptions import ValidationError
from paceline.messages import EngineInfo, EngineRequest, SamplingSpec
from tests.media.conftest import FAMILIES, SPECIAL
from tests.support.pictures import asking, image_part, noise

A, B = noise(64, 64, 1), noise(96, 64, 2)
EACH = "{% for m in messages %}[{{ m.role }}]BODY{% endfor %}"
PARTS = "{% for p in m.content %}{{ '(<image>)' if p.type == 'image' else p.text }}{% endfor %}"
TEMPLATES = {
    "only parts": (PARTS, "[user]Look.[assistant][tool]0(<image>)[tool]1(<image>)"),
    "only strings": ("{{ m.content }}", "[user]Look.[assistant][tool]0<image>[tool]1<image>"),
    "parts for users alone": (
        f"{{% if m.role == 'user' and m.content is not string %}}{PARTS}"
        "{% else %}{{ m.content | string }}{% endif %}",
        "[user]Look.[assistant][tool]0<image>[tool]1<image>",
    ),
}


def results(*order):
    calls = [{"id": str(n), "function": {"name": "f", "arguments": "{}"}} for n in (0, 1)]
    return [
        {"role": "user", "content": "Look."},
        {"role": "assistant", "tool_calls": calls},
        *(
            {"role": "tool", "tool_call_id": str(n), "content": [str(n), image_part((A, B)[n])]}
            for n in order
        ),
    ]


@pytest.mark.parametrize("family", FAMILIES)
def test_typed_placeholders_lie_outside_every_span(front, family):
    ours, typed = front(family), "".join(SPECIAL)
    clean = ours.chat(asking(A, "-", B))
    prompt = ours.chat([{"role": "system", "content": typed}, *asking(typed, A, typed, B, typed)])
    assert [item.digest for item in prompt.media] == [item.digest for item in clean.media]
    for item, same in zip(prompt.media, clean.media, strict=True):
        assert prompt.token_ids[item.start : item.end] == clean.token_ids[same.start : same.end]
    ends = [0, *(edge for item in prompt.media for edge in (item.start, item.end)), None]
    gaps = [prompt.token_ids[a:b] for a, b in zip(ends[::2], ends[1::2], strict=True)]
    assert [ours.tokenizer.decode(gap).count(typed) for gap in gaps] == [2, 1, 1]


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_tools_images_reach_each_kind_of_template(front, name):
    body, expected = TEMPLATES[name]
    prompt = front("idefics3").chat(results(0, 1), chat_template=EACH.replace("BODY", body))
    assert (prompt.text, len(prompt.media)) == (expected, 2)


def test_images_follow_results_that_are_put_in_order(front):
    body = "{{ raise_exception('One.') if m.tool_calls and m.tool_calls[1:] }}"
    body += "{{ m.content }}{{ m.tool_calls | tojson if m.tool_calls }}"
    prompt = front().chat(results(1, 0), chat_template=EACH.replace("BODY", body))
    assert prompt.text.index("[tool]0<|vision_start|>") < prompt.text.index("[tool]1")
    assert [item.shape[2] for item in prompt.media] == [64, 96]


def test_items_and_places_must_agree(front):
    ours = front("idefics3")
    with pytest.raises(ValidationError, match="the chat template shows 0"):
        ours.chat(asking(A), chat_template="Nothing {{ 1 }}")
    for given in {"prompt": "<image><image>"}, {"prompt": "None"}, {"prompt_token_ids": [300]}:
        with pytest.raises(ValidationError, match="has 1 of type image, but the prompt has <im"):
            ours.read(given | {"multi_modal_data": {"image": A}})


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"limit_mm_per_prompt": {"image": 1}}, "has 2 of type image, and limit_mm_per_prompt"),
        ({"limit_mm_per_prompt": '{"image": {"count": 0}}'}, "limit_mm_per_prompt allows none"),
        ({"language_model_only": True}, "language_model_only allows none"),
        ({"hf_overrides": {"model_type": "llama"}}, "reads only text"),
        ({"hf_overrides": {"image_token_id": 511}}, "processor could not be loaded"),
    ],
)
def test_images_that_are_not_read_are_refused_with_the_cause(front, options, words):
    with pytest.raises(ValidationError, match=words):
        front(**options).chat(asking(A, B))


def test_the_router_tells_images_apart(front):
    ours = front("gemma4")
    sizes = "max_model_len max_num_seqs max_num_batched_tokens block_size num_blocks kv_cache_bytes"
    info = EngineInfo(platform="", device="", dtype="", **dict.fromkeys(sizes.split(), 16))
    router = Router([info, info], prefix_caching=True)

    def route(seed):
        prompt = ours.chat(asking(noise(8, 8, seed)))
        sampling = SamplingSpec(seed=0, max_tokens=1)
        sequence = EngineRequest(
            request_id="", prompt_token_ids=prompt.token_ids, sampling=sampling, media=prompt.media
        )
        return router.choose(sequence, {0: 0, 1: 0})

    assert list(map(route, [1, 2, 2, 1, 1])) == [0, 1, 1, 0, 0]
