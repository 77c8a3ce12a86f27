"""The system's Chromium, headless, able to reach nothing but the loopback address."""

import json
import shutil
from contextlib import contextmanager

import pytest

FLAGS = [
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--no-proxy-server",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--disable-gpu",
]
PATIENCE_MS = 60_000
CHAT = "**/v1/chat/completions"

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect


@contextmanager
def chromium():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if program is None:
        pytest.skip("needs Chromium (on Debian: apt install chromium)")
    expect.set_options(timeout=PATIENCE_MS)
    with (
        playwright.sync_playwright() as driver,
        driver.chromium.launch(executable_path=program, args=FLAGS) as browser,
    ):
        yield browser


@contextmanager
def tab(browser, origin, **settings):
    """Fails on a script's error, a breach of the page's policy, or a request to another origin."""
    with browser.new_context(**settings) as context:
        context.set_default_timeout(PATIENCE_MS)
        page = context.new_page()
        errors, messages, urls = [], [], []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda message: messages.append(message.text))
        page.on("request", lambda request: urls.append(request.url))
        yield page
    assert errors == []
    assert [text for text in messages if not text.startswith("Failed to load resource")] == []
    assert urls and [url for url in urls if not url.startswith(f"{origin}/")] == []


def sign_in(page, key):
    page.get_by_label("API key").fill(key)
    page.get_by_role("button", name="Connect").click()


def fill(page, **settings):
    for name, value in settings.items():
        box = page.locator(f"#settings [name={name}]")
        if not box.evaluate("box => box.closest('details').open"):
            box.locator("xpath=ancestor::details/summary").click()
        if name in ("reasoning_effort", "tool_choice"):
            box.select_option(value)
        else:
            box.fill(value if isinstance(value, str) else json.dumps(value))


def add_fields(page, **fields):
    """To the page's chat requests, on their way to the server."""

    def add(route):
        route.continue_(post_data=json.dumps(route.request.post_data_json | fields))

    page.route(CHAT, add)


def type_message(page, text):
    page.get_by_label("Message").fill(text)
    page.get_by_label("Message").press("Enter")


def finished_reply(page):
    reply = page.locator(".reply").last
    expect(reply.locator("footer")).to_contain_text("first in")
    return reply


def ask(page, text):
    """The request that the page made, and the reply's element."""
    with page.expect_request(CHAT) as sent:
        type_message(page, text)
    return sent.value.post_data_json, finished_reply(page)
