"""The worker's page in headless Chromium."""

import contextlib
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from harness.processes import TIMEOUT_SECONDS

expect.set_options(timeout=1000 * TIMEOUT_SECONDS)


@contextlib.contextmanager
def chromium():
    program = shutil.which("chromium-headless-shell") or shutil.which("chromium")
    if not program:
        pytest.skip("neither chromium-headless-shell nor chromium is installed")
    flags = ["--no-proxy-server", "--host-resolver-rules=MAP *.test 127.0.0.1"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=flags)


class Visitor:
    """One tab, and what a person does in it. `options` are those of Playwright's new_page().

    `fields` are added to each chat request on its way, so that a test can steer the tiny model.
    """

    def __init__(self, browser, url, **options):
        self.page = browser.new_page(**options)
        self.page.set_default_timeout(1000 * TIMEOUT_SECONDS)
        self.fields = {}
        self.chats = []  # The bodies of the chat requests, as the page made them.
        self.urls = []  # Of every request.
        self.faults = []  # Exceptions, and whatever the page's security policy refused.
        self.page.on("request", lambda request: self.urls.append(request.url))
        self.page.on("pageerror", lambda error: self.faults.append(error.message))
        self.page.on("console", self._note_refusal)
        self.page.route("**/v1/chat/completions", self._steer)
        self.response = self.page.goto(url)
        self.turns = self.page.locator("article")

    def _note_refusal(self, message):
        if "Content Security Policy" in message.text:
            self.faults.append(message.text)

    def _steer(self, route):
        self.chats.append(route.request.post_data_json)
        route.continue_(post_data=self.chats[-1] | self.fields)

    def click(self, name, within=None):
        (within or self.page).get_by_role("button", name=name, exact=True).click()

    def log_in(self, key):
        self.page.get_by_label("API key").fill(key)
        self.click("Connect")

    def send(self, text):
        self.page.get_by_label("Message", exact=True).fill(text)
        self.page.keyboard.press("Enter")

    def edit(self, index, text):
        self.click("Edit", self.turns.nth(index))
        self.page.get_by_label("Edited message").fill(text)
        self.click("Fork")

    def answer(self, state="done"):
        """Waits until the last turn is in this state, and returns its answer."""
        expect(self.turns.last).to_have_attribute("data-state", state)
        return self.texts(".answer")[-1]

    def ask(self, text):
        self.send(text)
        return self.answer()

    def texts(self, selector):
        return self.page.locator(selector).all_text_contents()
