"""A report open in the system's Chromium."""

import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import sync_playwright

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
LAPTOP = {"width": 1366, "height": 700}


@contextmanager
def chromium():
    if not CHROMIUM:
        pytest.skip("there is no chromium on PATH (on Debian: apt-get install chromium)")
    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu", "--disable-quic"])


@contextmanager
def watched(browser):
    """A tab with empty storage. It fails the test on any error, or any request but for the file that it was sent to."""
    with browser.new_context(viewport=LAPTOP, offline=True) as context:
        tab, faults = context.new_page(), []
        tab.on("pageerror", lambda error: faults.append(error.stack))
        tab.on("console", lambda message: message.type == "error" and faults.append(message.text))
        tab.on("request", lambda asked: asked.url.startswith(("file:", "data:", "blob:")) or faults.append(asked.url))
        yield tab
        assert faults == []


def show(tab, path):
    tab.goto(f"file://{path}")
    tab.evaluate("new Promise(drawn => requestAnimationFrame(() => requestAnimationFrame(drawn)))")
    return tab
