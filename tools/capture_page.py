"""Takes the pictures of docs/page.md, and measures what an open page costs the decode worker.

Start `kvrelay up HuggingFaceTB/SmolLM2-135M-Instruct`, and give this its decode worker's process
id. It needs chromium-headless-shell and the Python environment that scripts/test sets up.
"""

import argparse
import json
import os
import shutil
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from playwright.sync_api import Page, sync_playwright

URL = "http://127.0.0.1:8100"
DOCS = Path(__file__).parent.parent / "docs"
MEASURED_SECONDS = 60
LISTED_REQUESTS = 32


def complete(text: str, **fields: object) -> None:
    body = json.dumps({"messages": [{"role": "user", "content": text}], **fields}).encode()
    with urllib.request.urlopen(f"{URL}/v1/chat/completions", body) as reply:
        reply.read()


def say(page: Page, text: str, instead_of_turn: int | None = None) -> None:
    if instead_of_turn is None:
        page.get_by_label("Message", exact=True).focus()
    else:
        page.get_by_role("button", name="Edit").nth(instead_of_turn).click()
    page.locator("textarea:focus").fill(text)
    page.keyboard.press("Enter")
    page.wait_for_selector("article:last-child[data-state=done]")
    page.wait_for_timeout(2000)


def take_pictures(page: Page) -> None:
    page.get_by_text("Settings").click()
    page.get_by_label("Temperature").fill("0")
    page.get_by_text("Settings").click()
    say(page, "What is the capital of France?")
    say(page, "Name three things to see there.")
    say(page, "Which of them is the oldest?")
    say(page, "Which river runs through it?", instead_of_turn=1)
    say(page, "Describe it in two sentences.", instead_of_turn=1)
    say(page, "Suggest one dish to try there.")
    page.mouse.move(0, 0)
    # The choices of this request share its prompt's pages.
    log = " ".join(f"Step {step} moved {step * 7 % 23} pages." for step in range(100))
    with ThreadPoolExecutor() as pool:
        request = pool.submit(complete, log, n=4, max_tokens=400, ignore_eos=True)
        page.locator("#requests li[data-state=running] .bar .decode").wait_for()
        page.screenshot(path=DOCS / "page-light.png")
        page.emulate_media(color_scheme="dark")
        page.screenshot(path=DOCS / "page-dark.png")
        request.result()


def share_of_a_core(pid: int) -> float:
    def cpu_seconds() -> float:
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    before = cpu_seconds()
    time.sleep(MEASURED_SECONDS)
    return (cpu_seconds() - before) / MEASURED_SECONDS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pid", type=int)
    pid = parser.parse_args().pid
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium-headless-shell")
        )
        page = browser.new_page(viewport={"width": 1360, "height": 592})
        page.goto(URL)
        take_pictures(page)
        for _ in range(LISTED_REQUESTS):
            complete("Hello", max_tokens=1)
        print(f"with the page open: {share_of_a_core(pid):.2%} of a core")
    print(f"without it: {share_of_a_core(pid):.2%} of a core")


if __name__ == "__main__":
    main()
