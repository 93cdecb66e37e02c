import os
import shutil

import pytest

from jaxossl.review.results import write_results
from tests.evaluation import made

pytestmark = pytest.mark.slow
FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync"
)


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    webdriver = pytest.importorskip("selenium.webdriver")
    chromium, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not chromium or not driver:
        pytest.skip("needs chromium and chromedriver on PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    for flag in (*FLAGS.split(), f"--user-data-dir={tmp_path_factory.mktemp('profile')}"):
        options.add_argument(flag)
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        options.add_argument("--no-sandbox")  # Chromium does not start as root otherwise
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as opened:
        yield opened


@pytest.mark.parametrize("width", [1200, 360])
def test_the_page_shows_everything_within_the_window_and_runs_nothing(browser, tmp_path, width):
    write_results(tmp_path, made.hostile_run(tmp_path))
    window = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", window)
    browser.get((tmp_path / "report.html").as_uri())

    def each(selector, expression):
        script = f"return [...document.querySelectorAll('{selector}')].map(e => {expression})"
        return browser.execute_script(script)

    assert browser.title.endswith("jaxossl report")
    assert browser.get_log("browser") == []  # a blocked request or a bad SVG value would show here
    assert each("script", "1") == []
    sections = "notes scores unknown classes mislabeled duplicates curves skipped"
    assert each("section", "e.id") == sections.split()
    assert each("#classes td:first-child", "e.innerText")[:3] == list(made.HOSTILE)
    assert each("img", "e.naturalWidth") == [16] * (2 * 8 + 2 + 2)
    assert min(each("img", "e.clientWidth")) >= 48
    assert min(each("polygon", "e.getBoundingClientRect().height")) > 10
    assert each("html", "e.scrollWidth <= e.clientWidth") == [True]
    cutoff = each(".cutoff line", "e.getBoundingClientRect().left")[0]
    left, right = each(
        "polygon.kept", "[e.getBoundingClientRect().left, e.getBoundingClientRect().right]"
    )[0]
    assert left < cutoff < right
