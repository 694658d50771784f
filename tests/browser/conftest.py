"""Chromium, and a JupyterLab on loopback. CI fails without them; elsewhere these tests skip."""

import importlib.util
import os
import shutil

import pytest

from tests.browser.lab import Lab

FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-gpu",
]


@pytest.fixture(scope="session")
def chromium():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    missing = [name for name in ("playwright", "jupyterlab") if not importlib.util.find_spec(name)]
    if missing := missing + ["chromium"] * (path is None):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(
            f"browser tests need {', '.join(missing)}"
        )
    return path


@pytest.fixture(scope="module")
def browser(chromium):
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=90_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=FLAGS)


@pytest.fixture
def page(browser):
    opened = browser.new_page(viewport={"width": 1300, "height": 1600})
    opened.set_default_timeout(90_000)
    yield opened
    opened.close()


@pytest.fixture(scope="module")
def lab(chromium, tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("lab")) as started:
        yield started
