from tests.report.browser import browser, browser_name, open_page  # noqa: F401
