"""The playground as a person uses it. The oracle is the same request sent without the page."""

import base64
import re
import shutil

import pytest
from playwright.sync_api import expect

from tests.server.harness import CHAT, MODEL, wait_for
from tests.server.playground.browser import PHONE, visiting
from tests.support.images import noise, saved

LONG = "word " * 80
PICTURE = saved(noise(40, 30))
_HAND_OVER = """([type, data, name, mediaType]) => {
  const files = new DataTransfer();
  files.items.add(new File([new Uint8Array(data)], name, { type: mediaType }));
  const options = { bubbles: true, cancelable: true, clipboardData: files, dataTransfer: files };
  document.body.dispatchEvent(new (type === "drop" ? DragEvent : ClipboardEvent)(type, options));
}"""


def open_requests(server):
    return server.http.get("/v1/requests").json()["data"]


def copied(tab, button):
    button.click()
    expect(tab.button("Copied")).to_be_visible()
    return tab.page.evaluate("navigator.clipboard.readText()")


def test_only_the_pages_own_files_are_served_and_under_its_policy(server):
    for path, kind in (("/", "text/html"), ("/playground/main.js", "text/javascript")):
        headers = server.http.get(path).headers
        assert headers["content-type"] == f"{kind}; charset=utf-8"
        assert "default-src 'none'" in headers["content-security-policy"]
        assert "unsafe" not in headers["content-security-policy"]
    for name in ("app.py", "..%2Fapp.py", "%2E%2E", "main.js%00", "MAIN.JS"):
        assert server.http.get(f"/playground/{name}").status_code == 404


def test_a_conversation_has_the_servers_answers_and_figures(tab, server):
    sampling = {"temperature": 0.7, "top_p": 0.9, "max_tokens": 24, "seed": 5}
    tab.set(system="Be brief.", **sampling)
    messages = [{"role": "system", "content": "Be brief."}]
    for question in ("Name the capital of <b>France</b>.", "And of Spain?"):
        tab.ask(question)
        messages.append({"role": "user", "content": question})
        assert tab.bodies()[-1]["messages"] == messages
        reply = server.answer(CHAT, messages=messages, **sampling)
        messages.append({"role": "assistant", "content": reply["choices"][0]["message"]["content"]})
        expect(tab.turns.last.locator(".question")).to_have_text(question)
    assert copied(tab, tab.button("Copy").last) == messages[-1]["content"]
    made, cached, read = re.match(r"(\d+) tokens.*?(\d+) of (\d+)", tab.facts.inner_text()).groups()
    usage = reply["usage"]
    assert (int(made), int(read)) == (usage["completion_tokens"], usage["prompt_tokens"])
    assert 0 < int(cached) < int(read)

    tab.button("Again").click()
    expect(tab.button("Again")).to_be_visible()
    assert tab.bodies()[-1] == tab.bodies()[-2] and tab.turns.count() == 2
    tab.button("New").click()
    tab.ask("Hello")
    assert len(tab.bodies()[-1]["messages"]) == 2


def test_thinking_is_folded_code_is_copied_and_markup_does_nothing(tab, saying):
    markup = '<img src="http://example.org/a" onerror="alert(1)">'
    tab.add_to(CHAT, **saying(f"<think>Hm, {markup}</think># Hi\n{markup}\n```py\na < b\n```"))
    tab.ask("Hello")
    expect(tab.answer.get_by_role("heading")).to_have_text("Hi")
    expect(tab.answer.locator("p")).to_have_text(markup)
    expect(tab.page.get_by_role("status")).to_have_text(f"Hi {markup}")
    thought = tab.turns.get_by_text(f"Hm, {markup}")
    expect(thought).to_be_hidden()
    tab.turns.get_by_text("Thoughts").click()
    expect(thought).to_be_visible()
    assert copied(tab, tab.answer.get_by_role("button")) == "a < b"


def test_an_answer_is_paused_resumed_and_stopped_by_keyboard_alone(tab, server, saying):
    keyboard = tab.page.keyboard
    tab.add_to(CHAT, **saying(LONG, gap_s=0.05))
    expect(tab.page.locator("#picker")).to_be_visible()
    keyboard.type("Hello\n")
    expect(tab.answer).to_contain_text("word")
    for name in ("Add images", "Record", "Read answers aloud", "Pause"):
        keyboard.press("Tab")
        expect(tab.button(name)).to_be_focused()
        expect(tab.button(name)).to_have_css("outline-style", "solid")
    keyboard.press("Enter")
    expect(tab.page.locator("#lanes li")).to_contain_text("paused")
    expect(tab.page.locator("#cache-held")).to_have_text("0 MiB in use")
    (request,) = open_requests(server)
    assert request["status"] == "paused"
    expect(tab.answer).to_have_text(LONG[: request["completion_tokens"]])
    expect(tab.page.locator("#lanes li")).to_contain_text(
        f"{request['prompt_tokens']} + {request['completion_tokens']}"
    )

    expect(tab.button("Resume")).to_be_focused()
    keyboard.press("Space")
    expect(tab.answer).to_contain_text(LONG[: request["completion_tokens"] + 5])
    keyboard.press("Escape")
    expect(tab.facts).to_contain_text(re.compile(r"tokens/s.*stopped"))
    assert LONG.startswith(tab.answer.inner_text())
    assert float(re.search(r"([\d.]+) tokens/s", tab.facts.text_content())[1]) < 40
    expect(tab.message).to_be_focused()
    wait_for(lambda: not open_requests(server))


def test_enter_does_not_send_while_composing_or_with_shift(tab):
    expect(tab.page.locator("#picker")).to_be_visible()
    session = tab.page.context.new_cdp_session(tab.page)
    session.send("Input.imeSetComposition", {"text": "に", "selectionStart": 1, "selectionEnd": 1})
    session.send("Input.dispatchKeyEvent", {"type": "rawKeyDown", "key": "Enter"})
    session.send("Input.insertText", {"text": "日本"})
    tab.page.keyboard.press("Shift+Enter")
    expect(tab.message).to_have_value("日本\n")
    assert tab.bodies() == []


def test_images_that_are_picked_dropped_or_pasted_reach_the_model(tab, server):
    tab.set(max_tokens=1)
    expect(tab.page.locator("#picker")).to_be_visible()
    with tab.page.expect_file_chooser() as chooser:
        tab.button("Add images").click()
    chooser.value.set_files({"name": "picked.png", "mimeType": "image/png", "buffer": PICTURE})
    for way, name in (("drop", "dropped.png"), ("paste", "pasted.png"), ("drop", "spare.png")):
        tab.page.evaluate(_HAND_OVER, [way, list(PICTURE), name, "image/png"])
        expect(tab.page.get_by_alt_text(name)).to_be_visible()
    tab.button("Remove spare.png").click()
    tab.page.evaluate(_HAND_OVER, ["drop", [1], "notes.pdf", "application/pdf"])
    expect(tab.notice).to_contain_text("notes.pdf is not an image")
    tab.ask("What?")
    image = {"url": f"data:image/png;base64,{base64.b64encode(PICTURE).decode()}", "detail": "low"}
    content = [{"type": "image_url", "image_url": image}] * 3 + [{"type": "text", "text": "What?"}]
    messages = [{"role": "user", "content": content}]
    assert tab.bodies()[0]["messages"] == messages
    usage = server.answer(CHAT, messages=messages)["usage"]
    expect(tab.facts).to_contain_text(f"of {usage['prompt_tokens']} prompt tokens")


def test_a_refused_message_goes_back_to_the_composer_with_the_reason(tab, server):
    text = "long " * 200 + "end"
    expect(tab.page.locator("#picker")).to_be_visible()
    tab.page.evaluate(_HAND_OVER, ["drop", list(PICTURE), "kept.png", "image/png"])
    expect(tab.button("Remove kept.png")).to_be_visible()
    tab.send(text)
    expect(tab.button("Try again")).to_be_visible()
    expect(tab.notice).to_contain_text(server.refusal(CHAT, **tab.bodies()[0])["message"])
    expect(tab.button("Remove kept.png")).to_be_visible()
    assert tab.turns.count() == 0
    tab.set(top_p=2)
    tab.button("Try again").click()
    expect(tab.notice).to_contain_text("Top-p, in the settings")
    tab.page.reload()
    expect(tab.message).to_have_value(text)


def test_an_answer_that_fails_halfway_is_kept_with_the_reason(tab, saying):
    tab.add_to(CHAT, **saying(LONG, gap_s=0.02, fail_at=12))
    tab.ask("Hello")
    expect(tab.turns.get_by_role("alert")).to_contain_text("a string snapped")
    expect(tab.answer).to_contain_text("word")


def test_what_the_server_lacks_says_which_command_adds_it(tab):
    expect(tab.page.locator("#picker")).to_contain_text(MODEL)
    tab.button("Record").click()
    expect(tab.notice).to_contain_text("stretto serve openai/whisper")
    tab.button("Read answers aloud").click()
    expect(tab.notice).to_contain_text(re.compile(r"\[speech\].*stretto serve rhasspy/", re.S))
    tab.page.get_by_role("radio", name="Images").check()
    expect(tab.page.locator("#welcome")).to_contain_text(re.compile(r"\[diffusion\].*serve", re.S))
    expect(tab.message).to_have_attribute("placeholder", "Describe an image")


def test_the_live_view_shows_a_batch(tab, server, saying):
    tab.add_to(CHAT, **saying(LONG[:200], gap_s=0.05))
    expect(tab.page.locator("#picker")).to_be_visible()
    tab.button("Run three stories at once").click()
    expect(tab.page.locator("#lanes li")).to_contain_text([re.compile("writing.*word")] * 3)
    assert [request["cached_tokens"] > 0 for request in open_requests(server)].count(True) >= 2
    expect(tab.page.locator("#batch-summary")).to_have_text(re.compile(r"3 requests · [1-9]"))
    expect(tab.page.locator("#cache-summary")).to_have_text(re.compile(r"MiB of 64 MiB"))
    tab.button("Stop the stories").click()
    expect(tab.page.locator("#lanes li")).to_have_count(0)
    assert open_requests(server) == []


def test_a_hidden_page_asks_for_nothing(tab):
    def polls():
        tab.page.clock.run_for(10_000)
        tab.page.wait_for_timeout(100)
        return sum(request.url.endswith("/v1/requests") for request in tab.requests)

    def set_hidden(is_hidden):  # a headless browser's pages are always visible
        tab.page.evaluate(
            "value => { Object.defineProperty(document, 'hidden', {value, configurable: true});"
            "document.dispatchEvent(new Event('visibilitychange')) }",
            is_hidden,
        )

    tab.page.clock.install()
    expect(tab.page.locator("#cache-held")).not_to_be_empty()
    set_hidden(True)
    before = polls()
    assert polls() == before
    set_hidden(False)
    wait_for(lambda: polls() > before + 1)


def test_it_fits_a_phone_in_the_dark(browser, server, saying):
    wide = "w" * 70
    with visiting(browser, server.url, color_scheme="dark", **PHONE) as tab:
        tab.add_to(CHAT, **saying(f"{wide}\n```\n{wide}\n```\n|a|b|\n|-|-|\n|{wide}|c|"))
        tab.ask(wide)
        assert not tab.is_too_wide()
        for name in ("Send", "Again", "New", "Live view and settings"):
            expect(tab.button(name)).to_be_in_viewport(ratio=1)
        expect(tab.page.locator("body")).to_have_css("background-color", "rgb(25, 24, 23)")
        assert not any(request.url.endswith("/v1/requests") for request in tab.requests)
        tab.button("Live view and settings").tap()
        expect(tab.page.locator("#cache-held")).to_contain_text("in use")
        expect(tab.page.get_by_label("System prompt")).to_be_visible()
        assert not tab.is_too_wide()


@pytest.mark.slow
def test_it_asks_for_the_key_and_outlives_the_server(browser, serve, saying):
    with serve("--api-key", "sesame") as server, visiting(browser, server.url) as tab:
        dialog = tab.page.get_by_role("dialog")
        expect(dialog.get_by_label("API key")).to_be_focused()
        tab.page.keyboard.type("wrong\n")
        expect(dialog).to_contain_text("refused that key")
        tab.page.keyboard.press("Escape")
        tab.button("Try again").click()
        expect(dialog.get_by_label("API key")).to_be_focused()
        tab.page.keyboard.type("sesame\n")
        expect(tab.page.locator("#picker")).to_be_visible()
        tab.page.reload()

        tab.add_to(CHAT, **saying(LONG, gap_s=0.05))
        tab.send("Hello")
        expect(tab.answer).to_contain_text("word")
        server.process.kill()
        expect(tab.turns.get_by_role("alert")).to_contain_text("connection to the server was lost")
        tab.send("Still there?")
        expect(tab.notice).to_contain_text("does not answer")
        expect(tab.message).to_have_value("Still there?")
        expect(tab.answer).to_contain_text("word")


@pytest.mark.slow
def test_chat_models_on_disk_are_offered_and_loaded_by_a_message(browser, serve, tiny, tmp_path):
    for name in ("team/chat", "team/base"):
        shutil.copytree(tiny, tmp_path / name)
    (tmp_path / "team/base/chat_template.jinja").unlink()
    with serve("--model-dir", tmp_path) as server, visiting(browser, server.url) as tab:
        assert server.http.get("/v1/models/team/base").json()["tasks"][0] == "generate"
        expect(tab.page.locator("#model option")).to_have_text([MODEL, "chat"])
        tab.choose("team/chat")
        expect(tab.page.locator("#model-state")).to_have_text("on disk")
        tab.set(max_tokens=4, temperature=0)
        tab.ask("Hello")
        assert tab.bodies()[0]["model"] == "team/chat"
        expect(tab.facts).to_contain_text("4 tokens")
        expect(tab.page.locator("#model-state")).to_have_text("loaded")


# The browser's own reader and the page's, which gets the same bytes one at a time.
_READ_EVENTS = """async (text) => {
  const { events } = await import("./playground/api.js");
  const theirs = await new Promise((resolve) => {
    const source = new EventSource("stream");
    const seen = [];
    source.onmessage = ({ data }) => data !== "[DONE]" && seen.push(JSON.parse(data));
    source.onerror = () => {
      source.close();
      resolve(seen);
    };
  });
  const start = (controller) => {
    for (const byte of new TextEncoder().encode(text)) controller.enqueue(Uint8Array.of(byte));
    controller.close();
  };
  const ours = [];
  for await (const data of events(new Response(new ReadableStream({ start })))) ours.push(data);
  return [ours, theirs];
}"""


def test_the_page_reads_events_as_the_browser_does(tab):
    text = (
        '\ufeffdata: {"a": "é\u2028"}\n\n: comment\n\nid: 1\r\ndata:{"b":\r\ndata: 2}\r\n\r\n'
        'data: {"c": 3}\r\rdata: [DONE]\n\ndata: {"cut": "off"}\n'
    )
    tab.page.route(
        "**/stream", lambda route: route.fulfill(body=text, content_type="text/event-stream")
    )
    ours, theirs = tab.page.evaluate(_READ_EVENTS, text)
    assert ours == theirs == [{"a": "é\u2028"}, {"b": 2}, {"c": 3}]
