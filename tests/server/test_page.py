"""The chat page, in headless Chromium."""

import shutil

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright

from tests.rig.basics import from_llama_cpp, missing
from tests.rig.servers import PATIENCE, Server, until
from tests.rig.tiny_models import write_model

MARKUP = "<img src=x onerror=document.title=1><b>a</b><script>document.title=2</script>&amp;"
QUIET = "--disable-gpu --disable-quic --disable-background-networking --disable-component-update"


@pytest.fixture(scope="module")
def server(tmp_path_factory, model_path):
    folder = tmp_path_factory.mktemp("models")
    tiny = write_model(folder / "tiny.gguf", "llama", context=2048)
    template, tags = from_llama_cpp("Qwen3.5-4B.jinja").read_text(), ["<think>", "</think>"]
    thinker = write_model(folder / "thinker.gguf", "llama", template=template, tags=tags)
    (folder / "markup.gbnf").write_text(f'root ::= "{MARKUP}"')
    (folder / "models.ini").write_text(
        f"[short]\nmodel = {tiny}\nn = 200\n[endless]\nmodel = {model_path}\nignore-eos = 1\n"
        f"[thinker]\nmodel = {thinker}\nreasoning-budget = 9\nn = 30\n"
        f"[markup]\nmodel = {tiny}\ngrammar-file = {folder}/markup.gbnf\n[gone]\nmodel = gone.gguf\n"
    )
    flags = "--temp", 0, "-t", 1, "--spec-type", "prompt-lookup", "--api-prefix", "/llm"
    with Server("--models-preset", folder / "models.ini", *flags, "--api-key", "k", key="k") as up:
        yield up


@pytest.fixture(scope="module")
def browser():
    if not (path := next(filter(None, map(shutil.which, ("chromium", "google-chrome"))), None)):
        missing("Chromium is missing")
    expect.set_options(timeout=1000 * PATIENCE)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=QUIET.split())


@pytest.fixture
def page(browser, server):
    """At a phone's width, with the key given by keyboard. It loads nothing from elsewhere."""
    with browser.new_context(viewport={"width": 360, "height": 640}) as context:
        page, urls, faults = context.new_page(), [], []
        page.on("request", lambda request: urls.append(request.url))
        page.on("pageerror", lambda error: faults.append(error))
        page.goto(f"{server.url}/llm/")
        expect(page.get_by_label("API key")).to_be_focused()
        page.keyboard.type("k\n")
        expect(page.get_by_label("Message")).to_be_focused()
        yield page
        assert page.evaluate("scroller.scrollWidth <= 360 && document.body.scrollWidth <= 360")
        assert all(url.startswith(f"{server.url}/llm/") for url in urls) and not faults


def say(page, text, model=None):
    if model:
        page.get_by_label("Model").select_option(model)
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")
    return page.locator("article.assistant").last


def test_an_answer_with_its_drafts_then_another_model_and_a_reload(page, server):
    first = say(page, "abcabc")
    expect(first.locator(".figures")).to_contain_text("short")
    expect(first.locator(".figures")).to_contain_text("plain")
    body = {"model": "short", "messages": [{"role": "user", "content": "abcabc"}]}
    answer = server.http.post("/llm/v1/chat/completions", json=body).json()
    assert first.locator(".content").text_content() == answer["choices"][0]["message"]["content"]
    drafted = "".join(first.locator("mark").all_text_contents())
    assert drafted and f"{len(drafted)} of 200 tokens drafted" in first.text_content()
    second = say(page, "def", "thinker")
    expect(second.locator(".figures")).to_contain_text("thinker")
    expect(second.locator(".reasoning")).to_be_hidden()
    second.get_by_text("Reasoning").press("Enter")
    assert len(second.locator(".reasoning").inner_text()) == 9
    before = page.get_by_role("log").text_content()
    page.reload()
    expect(page.get_by_label("Model")).to_have_value("thinker")
    assert page.get_by_role("log").text_content() == before
    page.get_by_text("New chat").click()
    page.reload()
    expect(page.locator("article")).to_have_count(0)


def test_an_answer_streams_until_it_is_stopped(page, server):
    for count, stop in enumerate(
        (page.get_by_text("Stop", exact=True).click, lambda: page.keyboard.press("Escape")), 1
    ):
        answer = say(page, "abc", "endless")
        expect(answer.locator(".content")).not_to_be_empty()
        stop()
        expect(answer.locator(".figures")).to_contain_text("Stopped")
        line = f'lookup_answers_total{{reason="cancelled"}} {count}'
        until(lambda line=line: line in server.http.get("/llm/metrics?model=endless").text)


def test_an_error_is_shown_and_the_message_is_not_lost(page):
    for model, text, cause in (
        ("gone", "abc", "gone has no file"),
        ("short", "a" * 3000, "context"),
    ):
        say(page, text, model)
        expect(page.get_by_role("alert")).to_contain_text(cause)
        expect(page.get_by_label("Message")).to_have_value(text)
        expect(page.locator("article")).to_have_count(0)


def test_markup_stays_text(page):
    answer = say(page, MARKUP, "markup")
    expect(answer.locator(".figures")).to_contain_text("markup")
    for _ in range(2):
        assert page.locator(".content").all_text_contents() == [MARKUP, MARKUP]
        assert not page.locator("article :is(img, b, script)").count() and page.title() == "lookup"
        page.reload()


def test_only_the_pages_own_files_need_no_key(server):
    link = {"sec-fetch-site": "cross-site"}
    response = httpx.get(f"{server.url}/llm/", headers=link)
    assert "frame-ancestors 'none'" in response.headers["content-security-policy"]
    assert httpx.get(f"{server.url}/llm/api/tags").status_code == 401
    assert server.http.get("/llm/api/tags", headers=link).status_code == 403
    assert httpx.get(f"{server.url}/llm/", headers={"host": "a.test"}).status_code == 403
