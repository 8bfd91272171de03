from tests.report.browser import browser, open_page  # noqa: F401
