"""Rendering HTML reports in headless Chromium, with name resolution disabled."""

import os
import shutil
import subprocess

import pytest

_DISABLED_FEATURES = ("gpu", "background-networking", "component-update", "sync")


def render_in_browser(page_path):
    """Return the DOM of the loaded page, after asserting that it has no script and references no other file."""
    html = page_path.read_text()
    assert "<script" not in html
    assert html.count("src=") == html.count('src="data:') > 0
    browser = shutil.which("chromium")
    if not browser:
        pytest.skip("chromium is not on the PATH")
    command = [browser, "--headless", "--no-first-run", *(f"--disable-{name}" for name in _DISABLED_FEATURES)]
    command += ["--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={page_path.parent / 'profile'}"]
    if os.geteuid() == 0:
        command.append("--no-sandbox")
    command += ["--dump-dom", page_path.as_uri()]
    return subprocess.run(command, capture_output=True, text=True, timeout=120).stdout
