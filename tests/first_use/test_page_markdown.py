"""The page's Markdown: from a real reply, and then piece by piece in the browser."""

import random

from tests.first_use.browser import add_fields, ask, expect, fill

CODE = 'if a < b:\n\n    print("<b>*x*</b>")'
REPLY = f"# Hi\nA **bold** <img src=x> ![cat](https://example.com/c.png)\n```py\n{CODE}\n```"

# Streams each text in pieces of a size, and gives the elements that result, without their spans.
DRAW = """async ([texts, size]) => {
  const { Prose } = await import("./page/prose.js");
  const show = (node) => {
    if (node.nodeType === Node.TEXT_NODE) return node.data;
    const [tag, inner] = [node.localName, [...node.childNodes].map(show).join("")];
    if (["span", "div", "figure"].includes(tag)) return inner;
    if (tag === "figcaption") return "";
    return `${tag}${node.href ? `=${node.href} ` : node.value || ""}{${inner}}`;
  };
  return texts.map((text) => {
    const prose = new Prose();
    for (let at = 0; at < text.length; at += size) {
      prose.append([{ text: text.slice(at, at + size), tokens: [] }]);
      prose.draw();
    }
    return show(prose.view);
  });
}"""
DRAWN = {
    "a *b* **c** ***d*** ~~e~~ `*f*`": "p{a em{b} strong{c} em{strong{d}} del{e} code{*f*}}",
    "**a *b***, *c **d** e*": "p{strong{a em{b}}, em{c strong{d} e}}",
    "snake_case_name, 2*3*4, a * b * c, \\*x\\*, \\(y\\)": (
        "p{snake_case_name, 2*3*4, a * b * c, *x*, \\(y\\)}"
    ),
    "**open `tick [b": "p{**open `tick [b}",
    "one\r\ntwo\n\n## Three\n---": "p{one\ntwo}h4{Three}hr{}",
    "> a *b\n> c*\n> - d": "blockquote{p{a em{b\nc}}ul{li{p{d}}}}",
    "3. a\n  - b\n\n7. c\n   ```\n   d\n   ```\ne": (
        "ol{li3{p{a}ul{li{p{b}}}}li7{p{c}pre{d\n}}}p{e}"
    ),
    "````md\n```\n# a\n````\n```\nopen": "pre{```\n# a\n}pre{open}",
    "a\n| b | c |\n|:-|-:|\n| *d* | e \\| f | g |": (
        "p{a}table{tr{th{b}th{c}}tr{td{em{d}}td{e | f}td{g}}}"
    ),
    "[a](https://a.test/b_(c)) (http://d.test/e).": (
        "p{a=https://a.test/b_(c) {a} (a=http://d.test/e {http://d.test/e}).}"
    ),
    "<http://a.test> [b](mailto:c@a.test)": (
        "p{a=http://a.test/ {http://a.test} a=mailto:c@a.test {b}}"
    ),
}
STAYS_TEXT = [
    "[a](javascript:alert(1)) [b](JaVaScRiPt:x) [c](data:text/html,x) [d](file:///x)",
    "[a](//a.test) [b](/sleep) ![c](blob:x) <javascript:x> [](mailto:a)",
    "<script>alert(1)</script><a href=x>&lt;</a><!-- -->",
]


def test_a_reply_is_drawn_keeps_its_tokens_and_can_be_copied(page):
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.evaluate("window.reader = navigator.clipboard")
    fill(page, max_tokens=200)
    add_fields(page, structured_outputs={"choice": [REPLY]})
    _, reply = ask(page, "Hi")
    expect(reply.get_by_role("heading")).to_have_text("Hi")
    expect(reply.locator("img, b")).to_have_count(0)
    expect(reply.get_by_role("link", name="cat")).to_have_attribute("rel", "noopener noreferrer")
    token = reply.locator("strong .token").first
    token.hover()
    expect(page.get_by_role("tooltip").locator(".drawn")).to_contain_text(token.text_content())

    def copied(name):
        reply.get_by_label(name).click()
        expect(reply.get_by_label(name)).to_have_text("Copied")
        return page.evaluate("reader.readText()")

    assert copied("Copy code") == CODE
    page.evaluate("delete Navigator.prototype.clipboard")  # as over HTTP from another machine
    assert copied("Copy reply") == REPLY
    assert ask(page, "Again")[0]["messages"][1]["content"] == REPLY


def test_each_form_is_drawn_alike_however_the_stream_is_cut(page):
    expected = DRAWN | {text: f"p{{{text}}}" for text in STAYS_TEXT}
    for size in (1, 1000):
        assert page.evaluate(DRAW, [list(expected), size]) == list(expected.values())

    marks = ["*", "**", "_", "`", "```", "~~", "[", "](http://a.test)", "\n", "\n", "\n\n", "\r\n"]
    marks += ["- ", "1. ", "> ", "# ", "|", "\n|-|\n", "---", "  ", " ", "\t", "\\", "Q", "Q"]
    draw = random.Random(0)
    texts = ["".join(draw.choices(marks, k=30)) for _ in range(300)]
    whole = page.evaluate(DRAW, [texts, 1000])
    assert page.evaluate(DRAW, [texts, 1]) == whole


def test_endless_nesting_is_bounded_and_loses_no_text(page):
    forms = ("> ", "- ", "*a ", "[", "`a``", "**b *c* ", "](", "|", "http://")
    texts = [form * 5000 + "end" for form in forms] + ["*a " * 5000 + "b* " * 5000 + "end"]
    for drawn in page.evaluate(DRAW, [texts, 10**6]):
        assert drawn.rstrip("}").endswith("end") and len(drawn) > 5000


def test_a_long_reply_touches_only_what_is_new(page):
    changes = page.evaluate("""async () => {
      const { Prose } = await import("./page/prose.js");
      return ["word *a* ", "- item\\n", "line\\n", "para\\n\\n"].map((text) => {
        const prose = new Prose();
        const add = (text) => (prose.append([{ text, tokens: [] }]), prose.draw());
        add((text === "line\\n" ? "```\\n" : "") + text.repeat(2000));
        const observer = new MutationObserver(() => {});
        observer.observe(prose.view, { subtree: true, childList: true });
        add(text);
        const records = observer.takeRecords();
        return [records.length, records.some((record) => record.removedNodes.length)];
      });
    }""")
    assert all(0 < count < 6 and not has_removed for count, has_removed in changes), changes
