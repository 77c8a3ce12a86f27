"""The page before several models: one that sees, one that hears and one that ranks."""

import json

import pytest

from tests.first_use.browser import ask, expect, fill, tab, type_message
from tests.server.launch import serving
from tests.server.test_images import ONE_TILE, SMOLVLM, TINY
from tests.speech.voice import encode, read_aloud, sentence, words
from tests.support.pictures import as_file, as_url, disc

pytestmark = pytest.mark.slow

WHISPER, EMBEDDER = "openai/whisper-tiny", "sentence-transformers/all-MiniLM-L6-v2"
GIVE = """([kind, name, type, bytes]) => {
  const data = new DataTransfer();
  data.items.add(new File([Uint8Array.from(bytes)], name, { type }));
  const settings = { bubbles: true, cancelable: true, clipboardData: data, dataTransfer: data };
  const event = new (kind === "paste" ? ClipboardEvent : DragEvent)(kind, settings);
  return document.body.dispatchEvent(event);
}"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    toy = {"load-format": "dummy", "max-model-len": 1024, "mm-processor-kwargs": ONE_TILE}
    toy["hf-overrides"] = TINY | {"num_key_value_heads": 1, "vision_config": TINY}
    seeing = {"model": SMOLVLM, "served-model-name": "seeing", **toy}
    blind = seeing | {"served-model-name": "blind", "language-model-only": True}
    folder = tmp_path_factory.mktemp("several")
    broken = {"model": str(folder), "served-model-name": "broken"}
    models = [*map(json.dumps, (seeing, blind, broken)), WHISPER, EMBEDDER]
    with serving(folder, *models) as server:
        yield server


@pytest.fixture
def page(browser, server):
    with tab(browser, server.url) as page:
        page.goto(server.url)
        fill(page, max_tokens=2)
        yield page


def choose(page, name):
    page.get_by_label("Served model").select_option(name)


def give(page, kind, name, media_type, data):
    """Whether the browser would go on to act by itself, as by opening the file."""
    return page.evaluate(GIVE, [kind, name, media_type, list(data)])


def test_images_are_pasted_dropped_and_chosen(page):
    red, blue, green = (as_file(disc(colour)) for colour in ("red", "blue", "green"))
    give(page, "paste", "red.png", "image/png", red)
    assert not give(page, "drop", "blue.png", "image/png", blue)
    with page.expect_file_chooser() as chooser:
        page.get_by_label("Add an image").click()
    chooser.value.set_files({"name": "green.png", "mimeType": "image/png", "buffer": green})
    give(page, "drop", "notes.txt", "text/plain", b"a")
    expect(page.get_by_role("alert")).to_have_text("notes.txt is not an image.")
    give(page, "drop", "torn.png", "image/png", red[:200])
    page.get_by_label("Remove blue.png").click()

    type_message(page, "Which?")
    expect(page.get_by_role("alert")).to_contain_text("Image 3")
    expect(page.get_by_label("Message")).to_have_value("Which?")
    page.get_by_label("Remove torn.png").click()
    request, _ = ask(page, "Which?")
    *images, text = request["messages"][0]["content"]
    assert [part["image_url"]["url"] for part in images] == [as_url(red), as_url(green)]
    assert text == {"type": "text", "text": "Which?"}
    assert page.locator(".user img").first.evaluate("image => image.naturalWidth") == 320

    choose(page, "blind")
    expect(page).to_have_title("blind · paceline")
    expect(page.get_by_label("Add an image")).to_be_hidden()
    assert not give(page, "drop", "red.png", "image/png", red)
    expect(page.get_by_role("alert")).to_contain_text("Images cannot be sent")
    type_message(page, "And now?")
    expect(page.get_by_role("alert")).to_contain_text("Choose another model")


def test_a_recording_is_transcribed(page):
    choose(page, WHISPER)
    expect(page.get_by_label("Recording")).to_be_visible()
    recording = encode(read_aloud([sentence(0)]), container="mp3", codec="libmp3lame")
    give(page, "drop", "talk.mp3", "audio/mpeg", recording)
    start, transcript = page.get_by_role("button", name="Transcribe"), page.locator("#transcript")
    start.press("Enter")
    expect(page.get_by_text("Finished talk.mp3.")).to_be_visible()
    assert words(transcript.text_content()) == words(sentence(0))
    page.get_by_label("Format").select_option("srt")
    start.press("Enter")
    expect(transcript).to_contain_text("00:00:00,000 -->")

    page.get_by_label("Language").fill("elvish")
    start.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("“Language code”")
    expect(transcript).to_contain_text("farmer")
    huge = {"name": "huge.wav", "mimeType": "audio/wav", "buffer": bytes(2**25 + 1)}
    page.get_by_label("Recording").set_input_files(huge)
    start.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("the server takes 32 MiB")


def test_the_conversation_and_its_settings_outlast_a_change_of_model(page):
    ask(page, "Hi")
    choose(page, "broken")
    expect(page.get_by_role("heading", name="broken is not available")).to_be_visible()
    expect(page.get_by_role("alert")).to_contain_text("config.json")
    choose(page, EMBEDDER)
    page.get_by_role("button", name="Rank").click()
    expect(page.locator("#ranking li").first).to_contain_text("The Nile")
    choose(page, "blind")
    request, _ = ask(page, "Again")
    assert (request["model"], request["max_tokens"], len(request["messages"])) == ("blind", 2, 3)
    page.reload()
    expect(page).to_have_title("blind · paceline")
