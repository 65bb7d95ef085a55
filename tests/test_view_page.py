"""`torchray view --serve`, as a process, in a real browser."""

import os
import re
import shutil
import signal
import subprocess
from contextlib import chdir, contextmanager

import pytest

from tests.test_cli import TORCHRAY

pytest.importorskip("viser", reason="viser is not installed")

BROWSERS = (os.environ.get("TORCHRAY_BROWSER", ""), "chromium", "chromium-browser", "google-chrome")
MARKUP = "<img src=x onerror=window.ran=1>{window.ran=1}```"
ESCAPED = MARKUP.replace("<", "&lt;")
MODEL = f"""<mujoco><worldbody><geom name="floor" type="plane" size="0 0 1"/>
<body name="{ESCAPED}" pos="0 0 1"><freejoint/><geom name="shell {ESCAPED}" size="0.1"/></body></worldbody></mujoco>"""


@contextmanager
def served(folder, *arguments):
    command = [*TORCHRAY, "view", *arguments]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*command, "--serve", "--port", "18460"], cwd=folder, **pipes) as process:
        try:
            said = []
            for line in process.stderr:
                said.append(line)
                if line.startswith("Serving on"):
                    break
            else:
                pytest.fail("".join(said))
            yield process, line.split()[2]
        finally:
            process.kill()


@pytest.fixture
def page():
    playwright = pytest.importorskip("playwright.sync_api", reason="playwright is not installed")
    browser = next(filter(None, map(shutil.which, BROWSERS)), None)
    if browser is None:
        pytest.skip("no Chromium is on PATH; install it, or set TORCHRAY_BROWSER")
    flags = ["--enable-unsafe-swiftshader", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with playwright.sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=browser, args=flags).new_page()
        page.set_default_timeout(120_000)
        yield page


def test_moving_the_mount_updates_the_page_and_the_python(page, tmp_path):
    (tmp_path / "robot.xml").write_text(MODEL)
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    with served(tmp_path, "robot.xml", "--body", MARKUP, "--rpy-deg", "0", "90", "0") as (process, url):
        assert url.startswith("http://127.0.0.1:")
        page.set_viewport_size({"width": 900, "height": 600})
        page.goto(url)
        page.get_by_text(f"sits inside geom {'shell ' + MARKUP!r}").wait_for()
        assert page.evaluate("window.ran") is None

        page.get_by_role("textbox").nth(2).fill("-0.25")
        # Straight down at a floor, every pixel's depth is the height.
        page.get_by_text("The depth runs from 0.75 m").wait_for()
        assert page.get_by_text("sits inside").count() == 0
        assert page.get_by_text("100.0% end on geom 'floor'").count() == 1
        assert "pos=(0.0, 0.0, -0.25)" in page.get_by_text("import torchray").inner_text()

        # The page looks at where the mount was, and the handle's x arrow now points down from below there.
        box = page.locator("canvas").first.bounding_box()
        x, y = box["x"] + box["width"] / 2, box["y"] + 0.63 * box["height"]
        page.mouse.move(x, y)
        page.mouse.down()
        page.mouse.move(x, y + 30, steps=2)
        page.mouse.up()
        page.get_by_text("The depth runs from 0.75 m").wait_for(state="detached")
        assert [each for each in requests if re.match("https?:", each) and not each.startswith(url)] == []

        process.send_signal(signal.SIGINT)
        python, rest = process.communicate(timeout=60)
        assert process.returncode == 0
        assert "Traceback" not in rest
    with chdir(tmp_path):
        exec(python, names := {})
    x, y, z = names["mount"].pos.tolist()
    assert (names["mount"].body, x, y) == (MARKUP, 0, 0)
    assert -0.6 < z < -0.28
