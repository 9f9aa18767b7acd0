"""Chromium, offline, with a record of what each page asked for and what went wrong in it."""

from contextlib import contextmanager

from playwright.sync_api import sync_playwright

_FLAGS = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
_FLAGS += ["--disable-component-update", "--disable-sync", "--host-resolver-rules=MAP * ~NOTFOUND"]


@contextmanager
def chromium(program):
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=_FLAGS)


@contextmanager
def opened(browser, path, patience=60, settle=0):
    """The page once its charts are drawn. It must make no request and report no error."""
    faults = []
    with browser.new_context(offline=True, viewport={"width": 1280, "height": 900}) as context:
        page = context.new_page()
        page.wait_for_timeout(1000 * settle)
        page.set_default_timeout(1000 * patience)
        page.on("request", lambda request: request.url == path.as_uri() or faults.append(request.url))
        page.on("pageerror", lambda error: faults.append(str(error)))
        page.on("console", lambda message: message.type == "error" and faults.append(message.text))
        page.goto(path.as_uri())
        assert not faults, faults
        page.wait_for_selector("body[data-drawn-at]")
        yield page
    assert not faults, faults
