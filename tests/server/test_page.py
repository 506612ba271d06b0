"""The chat page. All but the first test drive Chromium, and are skipped without it or Playwright."""

import json
import random
import re
import shutil
import time
from html.parser import HTMLParser

import pytest
from markdown_it import MarkdownIt

from tests.chat.helpers import scripted
from tests.checkpoints import edit_json
from tests.server.helpers import serving, wait_for

TEMPLATE = "{# <think> #}{{ messages | tojson }}"
MARKDOWN = [
    "Some **bold**, *italic*, _slanted_, ***both***, ~~struck~~ and `code with **stars**`.",
    "**bold with *italic* inside** and *italic with **bold** inside*\nand a second line",
    "snake_case_name, 2 * 3 * 4, a ** b, \\*escaped\\*, ``a ` b`` and **`code`**",
    "[a link](https://example.com/a_(b)) and [**bold** mail](mailto:a@example.com)",
    "# One\n## Two *with emphasis*\ntext\n\n---\n\n#hashtag",
    "Steps:\n1. One\n   - inner\n   - second\n2. Two\n\n   ```sh\n   ls *\n     cd\n   ```\n3. Three\n\nAfter",
    "7. Seven\n8. Eight\n\n* star\n* **bold**: text\n\n- dash",
    "> quoted\n> > deeper\n>\n> - item\n\nout",
    "| a | b |\n|---|--:|\n| `x` | y \\| z |\n| **1** | 2 |\n\nafter",
    "````md\n```py\nx = 1 < 2\n```\n````\n\n~~~\n<b>&amp;</b>\n~~~",
    "```python\ndef f():  # still *streaming*\n    return 'x'",
]
MARKUP = [
    "<img src=x onerror=\"document.title='ran'\">",
    "<script>document.title='ran'</script>",
    "[click](javascript:document.title='ran')",
    "[click](data:text/html,x)",
    "<iframe src=/health></iframe><style>*{display:none}</style>",
]


def test_the_page_needs_no_key_and_no_other_file(folder):
    with serving(scripted(folder), api_keys=["secret"]) as server:
        response = server.http.get("/")
    assert (response.status_code, response.headers["content-type"]) == (200, "text/html; charset=utf-8")
    assert "default-src 'none'" in response.headers["content-security-policy"]
    assert not re.search(r'\b(src|href)="(?!data:)', response.text)


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("Chromium is not installed")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium)


@pytest.fixture(scope="module")
def thinker(folder, tmp_path_factory):
    copy = shutil.copytree(folder, tmp_path_factory.mktemp("page") / "model")
    edit_json(copy / "tokenizer_config.json", chat_template=TEMPLATE)
    return copy


@pytest.fixture(scope="module")
def reciting(thinker):
    with serving(scripted(thinker, context=2**15)) as client:
        yield client


@pytest.fixture
def page(browser, reciting):
    """Afterwards, it must have raised no error and asked for nothing but the server's own routes."""
    reciting.engine.core.script = "Hello"
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"]) as context:
        page, errors, urls = context.new_page(), [], set()
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: urls.add(re.sub(r"^http://127\.0\.0\.1:\d+", "", request.url)))
        page.goto(reciting.url)
        yield page
    assert not errors
    assert urls <= {"/", "/v1/models", "/v1/chat/completions"}


def send(page, text="Hi"):
    """Returns the request's body."""
    page.get_by_label("Message", exact=True).fill(text)
    with page.expect_request("**/completions") as sent:
        page.keyboard.press("Enter")
    return sent.value.post_data_json


def ask(page, text="Hi"):
    """Returns the request's body, once the answer has ended."""
    body = send(page, text)
    page.get_by_role("button", name="Send").wait_for()
    return body


class Outline(HTMLParser):
    """A document's structure and words, less the page's own wrappers and the paragraphs that tight lists lack."""

    def __init__(self, html):
        super().__init__()
        self.text = ""
        self.feed(re.sub("<figcaption>.*?</figcaption>", "", html).replace("s>", "del>"))
        self.text = re.sub(r"\s*(</?(?:li|pre|tr|t[hd]|table|[uo]l|blockquote|hr|h\d)\b[^>]*>)\s*", r"\1", self.text)
        self.text = re.sub(r"\n+", "\n", self.text).replace("\n</code>", "</code>").strip()

    def handle_starttag(self, tag, attributes):
        kept = [f" {value}" for name, value in attributes if name in ("href", "start") and value != "1"]
        self._add(tag, f"<{tag}{''.join(kept)}>")

    def handle_endtag(self, tag):
        self._add(tag, "" if tag == "hr" else f"</{tag}>")

    def handle_data(self, data):
        self.text += data

    def _add(self, tag, text):
        self.text += "\n" if tag == "p" else "" if tag in ("figure", "div", "span", "thead", "tbody") else text


@pytest.mark.slow
def test_markdown_has_the_structure_that_commonmark_gives_it(page, reciting):
    oracle = MarkdownIt("commonmark", {"html": False}).enable(["table", "strikethrough"])
    for text in MARKDOWN:
        reciting.engine.core.script = text
        ask(page)
        assert Outline(page.locator(".answer").last.inner_html()).text == Outline(oracle.render(text)).text


@pytest.mark.slow
def test_markup_stays_text_everywhere(page, reciting):
    text = "\n\n".join(MARKUP)
    reciting.engine.core.script = f"<think>\n{text}\n</think>\n\n{text}\n\n![picture]({reciting.url}/health)"
    ask(page, text)
    page.get_by_text("Reasoning", exact=True).click()
    assert page.locator(".user").inner_text() == page.locator(".reasoning").inner_text() == text
    assert page.locator(".answer p").all_inner_texts() == [*MARKUP, "picture"]
    assert page.locator("#turns :is(img, script, iframe, style, a:not([href^=http]))").count() == 0
    assert page.title() == "Warpsmith"


@pytest.mark.slow
def test_random_markers_lose_no_letter_and_never_hang_the_page(page, reciting):
    generator = random.Random(0)
    parts = [*"*_`~|>#-[]()\\ \n\n", "**", "```", "\n- ", "\n  ", "\n> ", "\n|-|\n", "Ж", "Ж", "Ж"]
    floods = ["> " * 1500 + "Ж", "- " * 1500 + "Ж", "**a *b _c [d " * 300]
    for text in (*("Ж" + "".join(generator.choices(parts, k=600)) for _ in range(5)), *floods):
        reciting.engine.core.script = text
        ask(page)
        assert page.locator(".answer").last.text_content().count("Ж") == text.count("Ж")


@pytest.mark.slow
def test_a_conversation_with_settings_outlives_a_reload(page, reciting):
    reciting.engine.core.script = "<think>\nHm.\n</think>\n\nUse:\n```sh\nls  -l\n```"
    assert ask(page, "One").keys() == {"messages", "stream", "stream_options"}
    assert not page.get_by_text("Hm.").is_visible()
    assert page.locator(".figures").inner_text().startswith(f"{len(reciting.engine.core.script) + 1} tokens")
    page.locator("figure").get_by_role("button", name="Copy").click()
    assert page.evaluate("navigator.clipboard.readText()") == "ls  -l"

    page.get_by_role("button", name="Settings").click()
    for label, value in {"System message": "Be brief", "Temperature": "0", "Top-p": "0.5", "Seed": "7"}.items():
        page.get_by_label(label).fill(value)
    page.reload()
    assert ask(page, "Two\nlines").items() >= {"temperature": 0, "top_p": 0.5, "seed": 7}.items()
    contents = [message["content"] for message in json.loads(reciting.engine.core.prompts[-1])]
    assert contents == ["Be brief", "One", "Use:\n```sh\nls  -l\n```", "Two\nlines"]

    with page.expect_request("**/completions") as again:
        page.get_by_role("button", name="Retry").click()
    assert [message["content"] for message in again.value.post_data_json["messages"]] == contents
    page.get_by_role("button", name="New chat").click()
    page.get_by_role("button", name="Send").wait_for()
    assert len(ask(page)["messages"]) == 2


@pytest.mark.slow
def test_the_speed_shows_while_it_streams_and_stop_frees_the_engine(page, reciting, monkeypatch):
    core = reciting.engine.core
    core.script, step = "word " * 5000, core.step
    monkeypatch.setattr(core, "step", lambda: time.sleep(0.02) or step())
    send(page)
    page.get_by_text(re.compile(r"\d tokens/s")).wait_for()
    page.get_by_role("button", name="Stop").click()
    page.get_by_text(re.compile("· stopped")).wait_for()
    wait_for(lambda: not core.stats().running)
    assert 0 < len(page.locator(".answer").inner_text()) < len(core.script) / 2


@pytest.mark.slow
def test_a_refused_message_is_explained_and_goes_back_into_the_box(page, thinker):
    with serving(scripted(thinker, "Hello", context=100), api_keys=["secret"]) as server:
        page.goto(server.url)
        page.get_by_text("needs an API key").wait_for()
        page.get_by_label("API key").fill("secret")
        ask(page, "long " * 50)
        assert "prompt is too long" in page.get_by_role("alert").inner_text()
        assert page.get_by_label("Message", exact=True).input_value() == "long " * 50
        assert len(ask(page)["messages"]) == 1
        assert page.locator("#model").inner_text() == "tiny"
    ask(page)
    assert "cannot be reached" in page.get_by_role("alert").inner_text()
    assert page.locator(".answer").all_inner_texts() == ["Hello"]
