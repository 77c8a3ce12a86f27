"""The guards on URLs. Every server here is the test's own, on the loopback interface."""

import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pytest

from paceline.exceptions import ConfigError, ValidationError
from paceline.media import download, limits
from tests.support.pictures import as_file, asking, image_part, noise

PICTURE = as_file(noise(64, 64))


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
        path, _, query = self.path.partition("?")
        self.send_response({"/to": 302, "/loop": 307, "/gone": 404}.get(path, 200))
        self.send_header("Location", unquote(query) or path)
        if path == "/huge":
            self.send_header("Content-Length", str(2**40))
        self.end_headers()
        if path in ("/slow", "/huge"):
            self.rfile.read(1)  # until the client hangs up
        else:
            self.wfile.write(PICTURE)

    def log_message(self, *args):
        pass


@pytest.fixture
def site():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.paths, port = [], server.server_port
        server.url, server.alias = f"http://127.0.0.1:{port}", f"http://localhost:{port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def trusting(front):
    return front(allowed_media_domains=["127.0.0.1", "*"])


def test_only_public_addresses_count_as_public():
    private = """0.0.0.0 10.1.2.3 100.64.0.1 127.8.0.1 169.254.0.1 172.16.0.1 192.0.0.99 192.168.0.1
        224.0.0.1 255.255.255.255 :: ::1 ::10.0.0.1 ::ffff:10.0.0.1 64:ff9b::a00:1 64:ff9b:1::1
        2001::1 2002:a00:1:: fc00::1 fe80::1%1 fec0::1 ff0e::1"""
    assert [text for text in private.split() if download.is_public(text)] == []
    assert all(
        map(download.is_public, ["11.0.0.1", "2a00::1", "::ffff:11.0.0.1", "64:ff9b::b00:1"])
    )


def test_by_default_no_spelling_reaches_a_private_address(front, site):
    for host in "127.0.0.1", "localhost", "[::ffff:127.0.0.1]", "user:secret@127.0.0.1":
        with pytest.raises(ValidationError, match="has no public address") as caught:
            front().item(f"http://{host}:{site.server_port}/a.png?key=secret")
        assert "/a.png'" in str(caught.value) and "secret" not in str(caught.value)
    for host in "2130706433", "127.1", "0x7f.0.0.1":
        with pytest.raises(ValidationError, match=r"^Image 1"):
            front().item(f"http://{host}:{site.server_port}/")
    assert site.paths == []


def test_a_public_address_is_fetched_and_each_redirect_is_judged_anew(front, site, monkeypatch):
    ours, verdicts = front(), iter([True, True, False])
    expected = ours.item(PICTURE)
    monkeypatch.setattr(download, "is_public", lambda address: next(verdicts))
    assert ours.item(f"{site.url}/a") == expected
    with pytest.raises(ValidationError, match="has no public address"):
        ours.item(f"{site.url}/to?/b")
    assert site.paths == ["/a", "/to?/b"]


def test_the_list_of_domains_narrows_and_widens(front, trusting, site):
    assert trusting.item(f"{site.url}/to?/a") == trusting.item(PICTURE)
    with pytest.raises(ValidationError, match="'localhost', which has no public address"):
        trusting.item(f"{site.url}/to?{site.alias}/b")
    with pytest.raises(ValidationError, match="'localhost', which has no public address"):
        front(allowed_media_domains=["local*"]).item(f"{site.alias}/c")
    with pytest.raises(ValidationError, match="--allowed-media-domains does not list"):
        front(allowed_media_domains=["127.0.0.1"]).item(f"{site.url}/to?{site.alias}/d")
    assert [path for path in site.paths if not path.startswith("/to")] == ["/a"]
    with pytest.raises(ConfigError, match="a host's name alone"):
        front(allowed_media_domains=[site.url])


def test_the_environments_proxy_is_not_used(trusting, site, monkeypatch):
    for name in "http_proxy", "HTTP_PROXY":
        monkeypatch.setenv(name, site.url)
    for name in "no_proxy", "NO_PROXY":
        monkeypatch.delenv(name, raising=False)
    trusting.item(f"{site.url}/a")
    assert site.paths == ["/a"]  # a proxy is sent the whole URL


@pytest.mark.parametrize(
    ("path", "words"),
    [
        ("/gone", "answered 404"),
        ("/loop", "redirected more than 5 times"),
        ("/to?file:///a.png", "does not lead to an http"),
        ("/huge", "past the limit of 128.0 MiB"),
    ],
)
def test_a_failed_download_is_refused_by_name(trusting, site, path, words):
    with pytest.raises(ValidationError, match=f"^Image 1 .*{site.url}.*{words}"):
        trusting.item(site.url + path)


def test_a_requests_downloads_share_the_limits(trusting, site, monkeypatch):
    monkeypatch.setattr(limits, "MAX_FETCHED_BYTES", len(PICTURE) * 3 // 2)
    one, other = image_part(f"{site.url}/a"), image_part(f"{site.url}/b")
    assert len(trusting.chat(asking(one, one)).media) == 2
    with pytest.raises(ValidationError, match=r"^Image [12] .*past the limit"):
        trusting.chat(asking(one, other))
    monkeypatch.setattr(limits, "MAX_FETCH_SECONDS", 0.1)
    with pytest.raises(ValidationError, match="did not arrive within"):
        trusting.item(f"{site.url}/slow")


def test_local_files_stay_inside_their_folder(front, tmp_path):
    inside, outside = tmp_path / "media", tmp_path / "media-private"
    for folder in inside, outside:
        folder.mkdir()
        (folder / "a b.png").write_bytes(PICTURE)
    (inside / "near").symlink_to(inside / "a b.png")
    (inside / "far").symlink_to(outside / "a b.png")
    (inside / "way").symlink_to(outside)
    (tmp_path / "alias").symlink_to(inside)
    os.mkfifo(inside / "pipe")
    ours = front(allowed_local_media_path=str(tmp_path / "alias"))
    for name in "a%20b.png", "near", "../alias/near":
        assert ours.item(f"file://{inside}/{name}") == ours.item(PICTURE)
    for name in "far", "way/a b.png", "%2e%2e/media-private/a b.png", "../missing":
        with pytest.raises(ValidationError, match="is outside --allowed-local-media-path"):
            ours.item(f"file://{inside}/{name}")
    for name in "pipe", "", "missing", "%00":
        with pytest.raises(ValidationError, match=r"not a regular file|cannot be read"):
            ours.item(f"file://{inside}/{name}")
    with pytest.raises(ValidationError, match="has no --allowed-local-media-path"):
        front().item(f"file://{inside}/near")
    with pytest.raises(ConfigError, match="is not a folder"):
        front(allowed_local_media_path=str(tmp_path / "missing"))
