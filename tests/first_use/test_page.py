"""The page at `/`, in a real browser against real servers."""

import json
import math
import re
import signal
from itertools import dropwhile

import httpx
import pytest

from tests.first_use.browser import (
    CHAT,
    add_fields,
    ask,
    expect,
    fill,
    finished_reply,
    sign_in,
    tab,
    type_message,
)
from tests.server.launch import HELLO, TOY_FLAGS, serving, wait_for

QUESTION = HELLO[0]["content"]
MARKUP = '<img src=x onerror="document.title=1"></div><b>é😀</b>'
ENDLESS = {"type": "array", "items": {"const": 1}, "minItems": 500}


def drawn_row(page):
    row = page.get_by_role("tooltip").locator(".drawn td")
    return row.first.text_content(), row.last.text_content()


def test_a_conversation_uses_the_settings_and_keeps_its_history(page, server):
    settings = {"temperature": 0.9, "top_k": 30, "seed": 7, "max_tokens": 9}
    fill(page, system="Be brief.", **settings)
    request, reply = ask(page, QUESTION)
    messages = [{"role": "system", "content": "Be brief."}, *HELLO]
    assert request["messages"] == messages and settings.items() <= request.items()
    text = server.chat(messages, **settings)["choices"][0]["message"]["content"]
    assert reply.locator(".content").text_content() == text.strip()

    request, _ = ask(page, "And of Spain?")
    assert [message["content"] for message in request["messages"][2:]] == [text, "And of Spain?"]
    page.get_by_role("button", name="New chat").click()
    assert ask(page, QUESTION)[0]["messages"] == messages
    expect(page.locator(".reply")).to_have_count(1)


def test_probabilities_show_on_hover_and_from_the_keyboard(page, server):
    _, reply = ask(page, QUESTION)
    scored = server.chat(logprobs=True)["choices"][0]["logprobs"]["content"]
    scored = [*dropwhile(lambda entry: entry["token"] == "\n", scored)]  # which Markdown leaves out

    def shows(index):
        token, percent = drawn_row(page)
        assert token == scored[index]["token"].replace(" ", "·").replace("\n", "↵")
        chance = 100 * math.exp(scored[index]["logprob"])
        assert float(percent.removesuffix("%")) == pytest.approx(chance, abs=0.1)

    reply.locator(".token").nth(3).hover()
    shows(3)
    expect(page.get_by_role("tooltip").locator("tr")).to_have_count(5)
    page.get_by_label("Message").hover()
    expect(page.get_by_role("tooltip")).to_be_hidden()
    page.keyboard.press("Shift+Tab")  # to the button that copies the reply
    page.keyboard.press("Shift+Tab")
    shows(0)
    page.keyboard.press("ArrowRight")
    shows(1)
    page.keyboard.press("Escape")
    expect(page.get_by_role("tooltip")).to_be_hidden()


def test_reasoning_stands_apart_and_markup_is_never_taken_for_a_token(page):
    fill(page, reasoning_effort="low", thinking_token_budget=6, max_tokens=30)
    fill(page, schema={"const": "think"})
    _, reply = ask(page, QUESTION)
    assert json.loads(reply.locator(".content").text_content()) == "think"
    assert reply.locator(".reasoning .text").text_content().strip()
    assert "think>" not in reply.text_content()
    for token in reply.locator(".token").all():
        token.hover()
        assert token.text_content().strip() in drawn_row(page)[0].replace("·", " ")


def test_a_tool_call_takes_a_result_and_the_model_goes_on(page):
    fill(page, tools="", tool_choice="required", max_tokens=60)
    page.locator("[data-example=tools]").click()
    _, reply = ask(page, "What is the weather in Rome?")
    card = reply.locator(".call")
    assert card.locator(".name").text_content() == "get_weather"
    arguments = card.locator("pre").text_content()
    assert json.loads(arguments).keys() == {"city"}
    explained = "".join(card.locator(".token").all_text_contents())
    assert explained.replace(" ", "") == arguments.replace(" ", "")

    expect(card.get_by_label("Result")).to_be_focused()
    page.keyboard.insert_text(MARKUP)
    page.keyboard.press("Shift+Enter")
    page.keyboard.insert_text("sunny")
    fill(page, max_tokens=4)
    with page.expect_request(CHAT) as sent:
        card.get_by_role("button").click()
    finished_reply(page)
    _, called, result = sent.value.post_data_json["messages"]
    [call] = called["tool_calls"]
    assert call["function"] == {"name": "get_weather", "arguments": arguments}
    assert result == {"role": "tool", "tool_call_id": call["id"], "content": f"{MARKUP}\nsunny"}
    assert sent.value.post_data_json["tool_choice"] == "auto"
    assert page.locator(".result").text_content() == result["content"]


def test_what_the_user_and_the_model_write_stays_text(page):
    fill(page, schema={"const": MARKUP}, max_tokens=80)
    _, reply = ask(page, MARKUP)
    assert page.locator(".user").text_content() == MARKUP
    assert json.loads(reply.locator(".content").text_content()) == MARKUP
    expect(page.locator("#messages img, #messages b")).to_have_count(0)
    reply.locator(".token", has_text="😀").hover()  # which takes several tokens
    assert page.get_by_role("tooltip").locator("table").count() > 1


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"schema": "{nope"}, "The JSON schema box does not hold JSON"),
        ({"temperature": 3}, "Temperature"),
        ({"schema": {"city": "Paris"}}, "holds no schema"),
        ({"tools": "[1]"}, "The Tools box must hold a tool"),
        # The server's refusals.
        ({"max_tokens": 5000}, re.compile("1024.*lower “Max tokens”")),
        ({"top_p": 0}, re.compile("^“Top p” must be")),
        ({"schema": {"type": "colour"}}, re.compile("^“JSON schema” was refused")),
    ],
)
def test_a_mistake_is_explained_and_the_message_is_kept(page, settings, words):
    fill(page, **settings)
    type_message(page, QUESTION)
    expect(page.get_by_role("alert")).to_contain_text(words)
    expect(page.get_by_label("Message")).to_have_value(QUESTION)
    fill(page, **dict.fromkeys(settings, "") | {"max_tokens": 1})
    assert ask(page, QUESTION)[0]["messages"] == HELLO
    expect(page.get_by_role("alert")).to_have_count(0)


def test_a_long_message_gets_advice_that_the_page_can_follow(page):
    type_message(page, "word " * 1100)
    expect(page.get_by_role("alert")).to_contain_text("Send less, or start a new chat.")
    assert "_" not in page.get_by_role("alert").text_content()


def test_a_schema_and_tools_reach_the_server_as_they_were_typed(page):
    number = 1234567890123456789
    schema = f'{{"enum": [{number}], "$defs": {{"2": {{}}, "1": {{"title": "\\"}},:"}}}}}}'
    named = f'{{"name": "id", "strict": true, "schema": {schema}}}'
    whole = f'{{"response_format": {{"type": "json_schema", "json_schema": {named}}}}}'
    for typed in (schema, named, whole):
        fill(page, schema=typed, max_tokens=30 if typed is named else 1)
        with page.expect_request(CHAT) as sent:
            type_message(page, "Hi")
        assert f'"schema":{schema}}}}}' in sent.value.post_data
        finished_reply(page)
    expect(page.locator(".content").nth(1)).to_have_text(str(number))

    parameters = {"type": "object", "properties": {"id": {"type": "integer", "maximum": number}}}
    function = {"name": "find", "parameters": parameters}
    tools = [{"type": "function", "function": function}]
    for typed in (tools, function, {"tools": [{"name": "find", "input_schema": parameters}]}):
        fill(page, schema="", tools=typed)
        assert ask(page, "Hi")[0]["tools"] == tools


def test_an_example_and_a_new_chat_can_be_undone(page):
    fill(page, max_tokens=2)
    ask(page, QUESTION)
    page.get_by_role("button", name="New chat").dblclick()
    expect(page.locator(".reply")).to_have_count(0)
    page.get_by_role("button", name="Bring back the last chat").click()
    assert len(ask(page, "Why?")[0]["messages"]) == 3

    fill(page, schema="{half typed")
    page.locator("[data-example=schema]").click()
    expect(page.get_by_label("JSON schema")).to_have_value(re.compile("is_capital"))
    page.get_by_role("button", name="Bring back my text").click()
    expect(page.get_by_label("JSON schema")).to_have_value("{half typed")


def test_an_outage_shows_while_it_lasts_and_leaves_a_gap(page, server):
    status, plot = page.locator("#status"), page.locator(".plot", has_text="KV cache")
    expect(plot.locator("polyline")).not_to_have_count(0)
    page.context.set_offline(True)
    type_message(page, QUESTION)
    expect(page.get_by_role("alert")).to_have_text("The server did not answer.")
    expect(status).to_have_text("The server does not answer.")
    expect(plot).to_contain_text("No reading")
    runs = plot.locator("polyline").count()
    page.context.set_offline(False)
    expect(page.get_by_role("alert")).to_have_count(0)
    expect(status).to_be_hidden()
    expect(plot.locator("polyline")).to_have_count(runs + 1)
    expect(page.get_by_label("Message")).to_have_value(QUESTION)

    server.process.send_signal(signal.SIGSTOP)
    try:
        expect(status).to_contain_text("frozen")
        expect(plot).to_contain_text("No reading")
    finally:
        server.process.send_signal(signal.SIGCONT)
    expect(status).to_be_hidden()


@pytest.mark.slow
def test_a_stalled_engine_and_a_crash_are_called_what_they_are(browser, smollm, tmp_path):
    flags = [*TOY_FLAGS, "--engine-stall-timeout=8"]
    with serving(tmp_path, smollm, *flags) as server, tab(browser, server.url) as page:
        page.goto(server.url)
        add_fields(page, ignore_eos=True)
        type_message(page, QUESTION)
        expect(page.locator(".token").first).to_be_attached()
        for child in server.children:
            child.suspend()
        try:
            expect(page.locator("#status")).to_have_text("The engine is stalled.")
        finally:
            for process in (server.process, *server.children):
                process.kill()
        expect(page.locator(".reply .state")).to_contain_text("Cut short. The connection")
        expect(page.locator("#status")).to_have_text("The server does not answer.")


def test_text_streams_until_it_is_stopped(page, server):
    aborted = server.metric("request_success_total", finished_reason="abort")
    fill(page, schema=ENDLESS, max_tokens=900)
    page.get_by_label("Message").fill(QUESTION)
    page.get_by_role("button", name="Send").dblclick(delay=50)
    expect(page.locator(".token").nth(20)).to_be_visible()
    page.wait_for_timeout(400)  # or the next click would be part of the double one
    page.get_by_role("button", name="Stop").click()
    expect(page.locator(".reply .state")).to_have_text("Stopped")
    wait_for(lambda: server.metric("request_success_total", finished_reason="abort") > aborted)


def test_the_plots_follow_other_clients_and_stay_out_of_the_log(page, server):
    body = {"prompt": "Hi", "n": 5, "temperature": 1, "max_tokens": 900, "ignore_eos": True}
    with server.http.stream("POST", "/v1/completions", json=body | {"stream": True}):
        expect(page.locator(".plot", has_text="Queue")).to_contain_text("2 running 3 waiting")
        for title in ("Output", "KV cache"):
            plot = page.locator(".plot", has_text=title)
            expect(plot.locator(".reading")).to_contain_text(re.compile(r"^[1-9]"))
            expect(plot.locator("polyline[points*=',-1']")).not_to_have_count(0)
    expect(page.locator(".plot", has_text="Queue")).to_contain_text("0 running 0 waiting")
    assert '/page/load HTTP/1.1" 200' not in server.log()


def test_a_phone_behind_a_proxy(browser, server):
    """The proxy publishes the server under /llm, and the address is typed with no last slash."""

    def strip_prefix(route):
        if not route.request.url.startswith(f"{server.url}/llm"):
            return route.fulfill(status=404)
        path = route.request.url.removeprefix(f"{server.url}/llm")
        return route.continue_(url=server.url + (path or "/"))

    phone = {"viewport": {"width": 360, "height": 640}, "has_touch": True, "is_mobile": True}
    with tab(browser, server.url, **phone) as page:
        page.route("**/*", strip_prefix)
        page.goto(f"{server.url}/llm", wait_until="commit")
        page.wait_for_url(f"{server.url}/llm/")
        sign_in(page, "wrong")
        expect(page.get_by_role("alert")).to_contain_text("refused that key")
        sign_in(page, server.key)
        page.get_by_role("button", name="Settings").tap()
        fill(page, max_tokens=8)
        page.get_by_role("button", name="Settings").tap()
        _, reply = ask(page, f"{QUESTION} {'x' * 100}")
        reply.locator(".token").last.tap()
        box = page.get_by_role("tooltip").bounding_box()
        assert box["x"] >= 0 and box["x"] + box["width"] <= 360
        assert page.evaluate("scroller.scrollWidth <= 360 && document.body.scrollWidth <= 360")
        page.reload()
        expect(page.get_by_label("Message")).to_be_visible()  # the key was kept


def test_a_pooling_model_ranks_in_place_of_chatting(browser, pooling_server):
    with tab(browser, pooling_server.url) as page:
        page.goto(pooling_server.url)
        expect(page.locator("#served")).to_contain_text("<b>it's</b>")
        expect(page.get_by_text("/v1/embeddings")).to_be_visible()
        expect(page.get_by_label("Message")).to_be_hidden()
        held = []
        page.route("**/rerank", lambda route: held.append(route))
        page.get_by_role("button", name="Rank").click()
        expect(page.get_by_text("Ranking…")).to_be_visible()
        wait_for(lambda: page.title() and held)[0].continue_()
        expect(page.locator("#ranking li").first).to_contain_text("The Nile")
        expect(page.get_by_text("Ranking…")).to_be_hidden()


def test_a_server_with_no_tokenizer_says_so(browser, smollm, tmp_path):
    with (
        serving(tmp_path, smollm, *TOY_FLAGS, "--skip-tokenizer-init") as server,
        tab(browser, server.url) as page,
    ):
        page.goto(server.url)
        expect(page.get_by_role("heading", name="no tokenizer")).to_be_visible()
        expect(page.get_by_label("Message")).to_be_hidden()
        path, body = re.search(r"curl \S+?:\d+(\S+) .* -d '(.*)'", server.log()).groups()
        assert server.post(path, **json.loads(body))["choices"][0]["token_ids"]


def test_only_the_files_are_served_without_the_key(server):
    with httpx.Client(base_url=server.url, trust_env=False) as stranger:
        policy = stranger.get("/").headers["content-security-policy"]
        assert "default-src 'none'" in policy and "unsafe" not in policy
        statuses = {"main.js": 200, "model": 401, "load": 401, "..%2Fapp.py": 404}
        assert {name: stranger.get(f"/page/{name}").status_code for name in statuses} == statuses
