import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.views.browser import launch


@pytest.fixture(scope="module")
def chromium():
    """One browser per module, since Playwright keeps an event loop running that would disturb other tests."""
    if not shutil.which("chromium"):
        give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        give_up("The browser tests need chromium on PATH.")
    expect.set_options(timeout=60_000)  # a busy machine may take longer than the default 5 s
    with sync_playwright() as playwright:
        browser = launch(playwright)
        yield browser
        browser.close()
