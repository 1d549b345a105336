"""The worker's page, as a person uses it in a browser."""

import re
from contextlib import closing

import pytest
from playwright.sync_api import expect

from harness.browser import Visitor, chromium
from harness.calls import GREEDY, ids, occupy, post_json, user
from harness.checkpoints import tiny_copy
from harness.security import ADA, BOB, PEER_NAME, Authority
from harness.thinker import THOUGHT, make_thinker
from harness.workers import started

MARKUP = (
    '<img src=x onerror="document.title=1"><script>document.title=2</script>'
    "</div><b>bold</b> &amp; {script}\n  <a href='javascript:document.title=3'>é😀</a>"
)


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def visit(browser):
    visitors = []

    def visit(url, **options):
        visitors.append(Visitor(browser, url, **options))
        visitors[-1].fields = GREEDY
        return visitors[-1]

    yield visit
    for visitor in visitors:
        visitor.page.close()
        assert visitor.faults == []


@pytest.fixture
def talking(visit, fleet, tmp_path):
    """A worker, and a visitor who has the start of an answer that would go on for minutes."""
    decode = fleet.decode(model=tiny_copy(tmp_path / "model", max_position_embeddings=1 << 18))
    visitor = visit(decode.url)
    visitor.fields = {"ignore_eos": True}
    visitor.send("Talk")
    expect(visitor.page.locator(".answer")).not_to_be_empty()
    visitor.fields = GREEDY
    return decode, visitor


def reply(text):
    return [{"role": "assistant", "content": text}]


def answer_of_api(worker, messages, **fields):
    body = post_json(worker.url + "/v1/chat/completions", messages=messages, **GREEDY | fields)
    return body["choices"][0]["message"]["content"]


def test_a_chat_has_the_answers_of_the_api_and_loads_nothing_from_elsewhere(visit, served):
    visitor = visit(served.url)
    first = visitor.ask("Hello")
    assert first == answer_of_api(served, user("Hello"))
    history = user("Hello") + reply(first) + user("Go on")
    assert visitor.ask("Go on") == answer_of_api(served, history)
    assert visitor.texts("#model") == ["tiny"]
    assert "Cut off at the token limit" in visitor.texts(".note")[-1]
    assert [url for url in visitor.urls if not url.startswith(served.url + "/v1/")] == [
        served.url + "/"
    ]


def test_settings_survive_a_reload_and_only_those_that_are_filled_in_are_sent(visit, served):
    visitor = visit(served.url)
    visitor.ask("a")
    assert visitor.chats[0].keys() == {"messages", "stream", "stream_options"}
    visitor.click("New chat")
    visitor.page.get_by_text("Settings").click()
    for label, value in [("System prompt", "Be brief"), ("Temperature", "0"), ("Token limit", "3")]:
        visitor.page.get_by_label(label).fill(value)
    visitor.page.reload()
    visitor.ask("b")
    sent = visitor.chats[1]
    assert sent["messages"] == [{"role": "system", "content": "Be brief"}, *user("b")]
    assert (sent["temperature"], sent["max_tokens"]) == (0, 3)


def test_an_edit_forks_and_both_branches_stay_in_the_tree_through_a_reload(visit, served):
    visitor = visit(served.url)
    first = visitor.ask("The trunk of this tree is long enough to fill a page or two")
    visitor.ask("left")
    visitor.ask("leaf")
    visitor.edit(1, "right")
    visitor.answer()
    trunk = visitor.texts(".question")[0]
    assert visitor.chats[-1]["messages"] == user(trunk) + reply(first) + user("right")
    assert "cached" in visitor.texts(".note")[-1]

    visitor.page.reload()
    expect(visitor.page.locator(".question")).to_have_text([trunk, "right"])
    branches = visitor.page.locator("#tree ul > li")
    assert [
        each.locator(".node span:first-child").all_text_contents() for each in branches.all()
    ] == [
        ["left", "leaf"],
        ["right"],
    ]
    branches.first.locator(".node").first.click()
    assert visitor.texts(".question") == [trunk, "left", "leaf"]
    assert visitor.texts("[aria-current=true] span:first-child") == [trunk, "left", "leaf"]


def test_regenerating_keeps_the_first_answer_as_a_branch(visit, served):
    visitor = visit(served.url)
    visitor.fields = {"guided_choice": ["one"]}
    visitor.ask("Count")
    visitor.fields = {"guided_choice": ["two"]}
    visitor.click("Regenerate")
    assert (visitor.answer(), visitor.chats[1]["messages"]) == ("two", user("Count"))
    visitor.page.locator(".node").first.click()
    assert visitor.texts(".answer") == ["one"]


def test_stop_keeps_the_text_so_far_and_cancels_the_request(talking):
    _, visitor = talking
    expect(visitor.page.locator("#requests li")).to_have_attribute("data-state", "running")
    visitor.click("Stop")
    assert visitor.answer("stopped")
    expect(visitor.page.locator("#requests li")).to_have_attribute("data-state", "cancelled")
    visitor.click("New chat")
    assert visitor.ask("Again")


def test_many_forks_at_once_leave_the_page_connected(talking):
    decode, visitor = talking
    visitor.fields = {"ignore_eos": True}
    for _ in range(7):
        visitor.click("Regenerate")
        expect(visitor.page.locator(".answer")).not_to_be_empty()
    expect(visitor.page.locator("#requests li[data-state=cancelled]")).to_have_count(5)
    expect(visitor.page.get_by_text("Answering…")).to_have_count(3)
    visitor.page.reload()
    assert visitor.answer("stopped")
    decode.await_no_requests()


def test_a_message_that_is_too_long_does_not_fail_the_next(visit, served):
    visitor = visit(served.url)
    visitor.send("x y " * 3000)
    visitor.answer("failed")
    assert "too long" in visitor.texts(".note")[0]
    assert visitor.ask("Hello") == answer_of_api(served, user("Hello"))


def test_reasoning_is_apart_from_the_answer_and_is_sent_back(visit, fleet, tmp_path):
    visitor = visit(fleet.decode(model=make_thinker(tmp_path / "model")).url)
    visitor.fields = THOUGHT | {"seed": 1}
    assert visitor.ask("Think") == "Yes."
    reasoning = visitor.page.locator(".reasoning .text")
    expect(reasoning).to_be_hidden()
    visitor.page.get_by_text("Reasoning", exact=True).click()
    expect(reasoning).to_be_visible()
    thought = reasoning.text_content()
    visitor.ask("Again")
    assert thought and visitor.chats[1]["messages"][1]["reasoning"] == thought


def test_markup_stays_text_wherever_it_comes_from(visit, fleet):
    decode = fleet.decode("--served-model-name", MARKUP)
    visitor = visit(decode.url)
    visitor.fields = {"guided_choice": [MARKUP]}
    assert visitor.ask(MARKUP) == MARKUP
    assert visitor.texts(".question") == visitor.texts("#model") == [MARKUP]
    assert visitor.texts(".node span") == [MARKUP[:80]] * 2
    visitor.fields = {"model": "<b>other</b>"}
    visitor.click("Regenerate")
    visitor.answer("failed")
    assert "<b>other</b>" in visitor.texts(".note")[0]
    assert visitor.page.locator("img, a, #chat b, #chat script").count() == 0
    assert visitor.page.title() == "kvrelay"


def test_the_page_needs_a_key_and_shows_only_its_owners_data(visit, fleet, tmp_path):
    keys = tmp_path / "keys"
    keys.write_text(f"{ADA} ada\n{BOB} bob\n")
    visitor = visit(fleet.decode("--api-keys-file", keys).url)
    page, problem = visitor.page, visitor.page.locator("#key-problem")
    for wrong, message in [("wrong-wrong-wrong", "does not accept"), ("clé", "printable ASCII")]:
        visitor.log_in(wrong)
        expect(problem).to_contain_text(message)
        expect(page.locator("main")).to_be_hidden()

    visitor.log_in(f" {ADA} ")
    visitor.ask("a secret of Ada's")
    expect(page.locator("#requests li")).to_have_count(1)
    keys.write_text(f"{BOB} bob\n")
    expect(problem).to_contain_text("does not accept")
    visitor.log_in(BOB)
    expect(page.locator(".worker")).to_have_count(1)
    assert (page.locator("#requests li").count(), "secret" in page.content()) == (0, False)

    visitor.click("Forget key")
    expect(page.get_by_label("API key")).to_be_visible()
    assert page.evaluate("sessionStorage.length") == 0
    assert not any(key in url for key in (ADA, BOB) for url in visitor.urls)


def test_the_page_works_at_a_dns_name_over_tls(visit, tmp_path):
    authority = Authority(tmp_path)
    flags = ("--tls-cert", authority.cert, "--tls-key", authority.key, "--http", "127.0.0.1:0")
    with started("decode", *flags) as worker:
        url = worker.url.replace("http://127.0.0.1", f"https://{PEER_NAME}")
        assert visit(url, ignore_https_errors=True).ask("Hello")


def test_the_activity_shows_phases_pages_and_how_busy_a_worker_is(visit, fleet):
    decode = fleet.decode(prefill=[fleet.prefill()])
    visitor = visit(decode.url)
    visitor.ask("A prompt that the prefill worker computes")
    row = visitor.page.locator("#requests li[data-state=ok]")
    expect(row.locator(".legend-item")).to_contain_text(["queue", "prefill", "transfer", "decode"])
    expect(row).to_contain_text(re.compile(r"\d+ tokens in \(\d+ relayed\), 12 out"))

    card = visitor.page.locator(".worker[data-role=decode]")
    cache = fleet.client(decode).cache_stats()
    counts = ["private 0", "shared 0", f"cached {cache.cached_pages}", f"free {cache.free_pages:,}"]
    expect(card.locator(".legend-item")).to_have_text(counts)
    expect(card.locator(".busy")).to_have_text("0% busy")
    # Three pages, and a fork that has the first two of them.
    session = fleet.client(decode).create_session()
    session.append(ids(48))
    session.fork(length=32)
    expect(card.locator(".legend-item")).to_contain_text(["private 1", "shared 2"])
    expect(row.first.locator(".legend-item")).to_have_text(
        [re.compile(f"^{phase} ") for phase in ("queue", "prefill", "transfer")]
    )
    with closing(occupy(fleet.client(decode))):
        expect(card).to_contain_text("1 running")
        expect(card.locator(".busy")).to_have_text(re.compile(r"^[1-9]\d*% busy"))


def test_a_prefill_worker_that_dies_is_shown_down_and_the_chat_goes_on(visit, fleet):
    prefill = fleet.prefill()
    visitor = visit(fleet.decode(prefill=[prefill]).url)
    badge = visitor.page.locator(".worker[data-role=prefill] .badge")
    expect(badge).to_have_text("up")
    prefill.stop()
    expect(badge).to_have_text("down")
    assert visitor.ask("Hello")
    expect(visitor.page.locator("#requests li")).to_contain_text(
        "decode worker computed the prompt"
    )
    prefill.start()
    expect(badge).to_have_text("up")


def test_a_decode_worker_that_dies_costs_no_text_and_the_page_comes_back(talking):
    decode, visitor = talking
    decode.stop()
    assert visitor.answer("failed")
    assert "connection to the worker broke" in visitor.texts(".note")[0]
    expect(visitor.page.locator("#problem")).to_contain_text("the worker does not answer")
    expect(visitor.page.locator(".worker .badge")).to_have_text("down")

    decode.start()
    expect(visitor.page.locator("#problem")).to_be_hidden()
    visitor.click("Regenerate")
    assert visitor.answer() == answer_of_api(decode, user("Talk"))


@pytest.mark.parametrize("width", [320, 800, 1400])
def test_a_long_word_does_not_widen_the_page(visit, served, width):
    visitor = visit(served.url, viewport={"width": width, "height": 700})
    visitor.ask("w" * 300)
    expect(visitor.page.locator("#requests li").first).to_be_visible()
    assert visitor.page.evaluate("document.documentElement.scrollWidth") == width
    assert visitor.page.locator("#turns").evaluate("e => e.scrollWidth - e.clientWidth") == 0
