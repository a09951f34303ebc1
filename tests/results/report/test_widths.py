"""The report's layout, in a real browser."""

import html
import re
import shutil
import subprocess

import pytest

from ton_pipeline.cli.export import show_report

BROWSER = shutil.which("chromium") or shutil.which("google-chrome")
WIDTHS = (360, 737, 800, 896, 961, 1280)
MEASURE = """<script>onload = () => {
    const overflow = frame => frame.contentDocument.documentElement.scrollWidth - frame.clientWidth;
    document.body.textContent = [...document.querySelectorAll("iframe")].map(overflow).join(" ");
}</script>"""


def overflows(page, folder):
    """By how many pixels the page is wider than a window of each width."""
    frames = "".join(f'<iframe width="{width}" srcdoc="{html.escape(page)}"></iframe>' for width in WIDTHS)
    (file := folder / "frames.html").write_text(f'<meta charset="utf-8">{MEASURE}{frames}', encoding="utf-8")
    flags = ["--headless", "--no-sandbox", "--hide-scrollbars", "--disable-background-networking", "--dump-dom"]
    command = [BROWSER, *flags, f"--user-data-dir={folder / 'profile'}", file.as_uri()]
    shown = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    return [int(each) for each in re.search("<body>(.*)</body>", shown)[1].split()]


@pytest.mark.slow
@pytest.mark.skipif(not BROWSER, reason="it needs Chromium")
def test_the_page_never_scrolls_sideways(project, finished):
    show_report(project, "exp")
    page = project.report("exp").read_text(encoding="utf-8")
    assert overflows(page, project.root) == [0] * len(WIDTHS)
    assert all(overflows(page + '<div style="width: 90rem">wide</div>', project.root))
