"""Headless Chromium, for the tests of the report and of the server's pages."""

import shutil

import pytest

PHONE_VIEWPORT, DESKTOP_VIEWPORT = {"width": 360, "height": 740}, {"width": 1280, "height": 900}


# The scope is not the session, since Playwright keeps an event loop running in the main thread.
@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api")
    executable = shutil.which("chromium") or shutil.which("chromium-browser")
    if not executable:
        pytest.skip("chromium is not on PATH")
    api.expect.set_options(timeout=30_000)
    with api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=["--disable-gpu"])


@pytest.fixture
def open_page(browser):
    """Opens a URL. A script error, a blocked load or a request to another host fails the test."""
    context, errors = browser.new_context(viewport=DESKTOP_VIEWPORT), []

    def open_url(url):
        allowed_prefixes = (url.rpartition("/")[0] + "/", "data:", "blob:")

        def check_message(message):
            # The browser also logs each response with an error status, which some tests expect.
            if message.type == "error" and "responded with a status" not in message.text:
                errors.append(message.text)

        def check_request(request):
            if not request.url.startswith(allowed_prefixes):
                errors.append(request.url)

        page = context.new_page()
        page.on("pageerror", errors.append)
        page.on("console", check_message)
        page.on("request", check_request)
        page.goto(url)
        page.locator("main").wait_for()
        return page

    yield open_url
    context.close()
    assert not errors


def fits_phone_viewport(page, width=PHONE_VIEWPORT["width"]):
    """Resize `page` to `width`, and return whether it needs no horizontal scrolling."""
    page.set_viewport_size(PHONE_VIEWPORT | {"width": width})
    page.evaluate("new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)))")
    return page.evaluate("document.documentElement.scrollWidth") <= width
