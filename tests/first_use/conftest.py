from pathlib import Path

import pytest

from tests.server.launch import serving


@pytest.fixture(scope="package")
def server(smollm, tmp_path_factory):
    """The real model with a key and a root path, and a template for tools and reasoning."""
    flags = ["--chat-template", Path(__file__).parents[1] / "server" / "agent.jinja"]
    flags += ["--api-key=s3cret", "--root-path=/llm", "--override-generation-config.temperature=0"]
    flags += ["--max-model-len=1024", "--num-gpu-blocks-override=128", "--block-size=16"]
    flags += ["--max-num-seqs=2"]
    with serving(tmp_path_factory.mktemp("server"), smollm, *flags, key="s3cret") as server:
        yield server


@pytest.fixture(scope="package")
def pooling_server(tmp_path_factory):
    """Under a name that a shell or a page could take for its own syntax."""
    flags = ["--served-model-name", '<b>it\'s</b> $(exit) "é"']
    model = "sentence-transformers/all-MiniLM-L6-v2"
    with serving(tmp_path_factory.mktemp("pooling"), model, *flags) as server:
        yield server


@pytest.fixture(scope="module")
def browser():
    from tests.first_use.browser import chromium  # which skips without Playwright

    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser, server):
    from tests.first_use.browser import fill, sign_in, tab

    with tab(browser, server.url) as page:
        page.goto(server.url)
        sign_in(page, server.key)
        fill(page, max_tokens=12)
        yield page
