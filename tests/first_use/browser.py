"""The system's Chromium, headless, able to reach nothing but the loopback address."""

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


@contextmanager
def chromium():
    playwright = pytest.importorskip("playwright.sync_api")
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if program is None:
        pytest.skip("needs Chromium (on Debian: apt install chromium)")
    playwright.expect.set_options(timeout=PATIENCE_MS)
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
