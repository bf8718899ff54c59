"""`flowaudio app`, used in headless Chromium as a visitor would. `nox -s browser` runs these."""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlparse

import pytest
from flowaudio_standins import small_model, write_steady_video

from treadle.flowaudio import Audio, FlowAudio
from treadle.videotokenizer.video import probe

pytestmark = pytest.mark.browser
HOSTILE = "<img src=x onerror=window.attacked=1>"
QUIET_BROWSER = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


def start(folder, *options):
    (folder / "tmp").mkdir()
    command = [sys.executable, "-m", "treadle.flowaudio", "app", "--device", "cpu", *map(str, options)]
    environment = {**os.environ, "TMPDIR": str(folder / "tmp"), "GRADIO_SERVER_NAME": "127.0.0.2"}
    process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=folder, env=environment)
    return process, process.stdout.readline().strip()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("app")
    small_model().save_pretrained(folder / "model")
    return folder


@pytest.fixture(scope="module")
def address(folder):
    process, address = start(folder, "--model", "model", "--max-upload-mb", 1, "--max-duration", 40)
    with process:
        yield address
        process.terminate()


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        path = os.environ.get("CHROMIUM") or shutil.which("chromium")
        yield playwright.chromium.launch(executable_path=path, args=QUIET_BROWSER)


@pytest.fixture
def page(browser, address, tmp_path):
    """The open page. Afterwards, it must have asked no other host for anything, and run no visitor's script."""
    page, elsewhere = browser.new_page(viewport={"width": 1200, "height": 900}), []
    page.route(
        lambda url: not url.startswith(address), lambda route: (elsewhere.append(route.request.url), route.abort())
    )
    page.goto(address)
    page.get_by_role("button", name="Generate").wait_for()
    yield page
    page.screenshot(path=tmp_path / "page.png", full_page=True)
    assert elsewhere == []
    assert page.evaluate("window.attacked") is None
    page.close()


def upload(page, path):
    page.locator("input[type=file]").first.set_input_files(path)
    page.locator(".file-preview").first.wait_for()


def generate(page):
    """Press the button, and return the status once that has changed."""
    from playwright.sync_api import expect

    status = page.get_by_label("Status")
    before = status.input_value()
    page.get_by_role("button", name="Generate").click()
    expect(status).not_to_have_value(before, timeout=120_000)
    return status.input_value()


def play(page):
    """Play the first sound. The button shows before the sound has loaded, and does nothing until then."""
    from playwright.sync_api import TimeoutError

    for _ in range(10):
        page.get_by_role("button", name="Play", exact=True).first.click()
        with suppress(TimeoutError):
            return page.get_by_role("button", name="Pause").wait_for(timeout=3000)
    pytest.fail("The sound never played.")


def download(page, name, folder):
    with page.expect_download() as coming:
        page.locator(f"td.download a[download='{name}']").click()
    coming.value.save_as(folder / name)
    return folder / name


def test_it_listens_on_loopback_with_analytics_off(page, address):
    assert urlparse(address).hostname == "127.0.0.1"
    assert page.request.get(f"{address}config").json()["analytics_enabled"] is False


def test_a_prompt_gives_the_model_s_own_sounds_to_play_and_download(page, folder, tmp_path):
    page.get_by_label("Prompt", exact=True).fill(f"rain {HOSTILE}")
    page.get_by_label("Seed").fill("7")
    page.get_by_label("number input for Guidance").fill("3")
    page.get_by_label("number input for Variations").fill("2")
    assert generate(page) == "Made 2 × 2.0 s."
    play(page)
    expected = FlowAudio.from_pretrained(folder / "model").generate(prompt=f"rain {HOSTILE}", seed=8, guidance=3)
    assert Audio.load(download(page, "seed8.wav", tmp_path)).samples.allclose(expected.samples, atol=1e-3)


@pytest.mark.parametrize(("name", "codec"), [("clip.mp4", "libx264"), ("no_browser_plays_this.mkv", "ffv1")])
def test_a_video_comes_back_with_sound_and_plays(page, tmp_path, name, codec):
    upload(page, write_steady_video(tmp_path / name, 1.2, lit=[10], codec=codec))
    assert generate(page) == "Made 1 × 1.2 s."
    page.locator("video").first.evaluate("video => video.play()")
    page.wait_for_function("document.querySelector('video').currentTime > 0.3")
    assert page.locator("video").first.evaluate("video => video.webkitAudioDecodedByteCount") > 0
    result = probe(download(page, "seed0.mp4", tmp_path))
    assert result.has_sound and result.clip().mean((1, 2, 3)).argmax() == 10


def test_progress_shows_while_it_works(page):
    page.get_by_label("Prompt", exact=True).fill("rain")
    page.get_by_label("Seconds").fill("40")
    page.get_by_label("number input for Variations").fill("4")
    page.get_by_role("button", name="Generate").click()
    page.wait_for_function(r"/Generating\s*-\s*[1-9][\d.]*%/.test(document.body.innerText)")


def test_bad_requests_get_a_message_and_the_page_goes_on(page, tmp_path):
    page.get_by_label("Prompt", exact=True).fill("rain")
    page.get_by_label("Seconds").fill("41")
    assert "this page makes 40 s at most" in generate(page)
    page.get_by_label("Seconds").fill("1")
    page.get_by_label("Seed").fill("-1")
    assert "seeds must be from 0" in generate(page)
    page.get_by_label("Seed").fill("1")
    assert generate(page) == "Made 1 × 1.0 s."
    (bad := tmp_path / f"{HOSTILE}.mp4").write_text("not a video")
    upload(page, bad)
    message = generate(page)
    assert "onerror" in message and ".mp4" in message and "served" not in message
    assert page.locator("td.download a[download='seed1.wav']").count() == 0


def test_an_upload_past_the_limit_is_refused(page, folder, tmp_path):
    (large := tmp_path / "large.mp4").write_bytes(bytes(1_100_000))
    page.locator("input[type=file]").first.set_input_files(large)
    page.get_by_text("exceed").first.wait_for()
    assert not list((folder / "tmp").rglob("large.mp4"))


def test_it_serves_no_file_of_the_folder_that_it_was_started_in(page, address, folder):
    assert page.request.get(f"{address}gradio_api/file={folder}/model/config.json").status == 403


def test_ctrl_c_ends_it_and_leaves_no_files(folder, tmp_path):
    process, address = start(tmp_path, "--model", folder / "model")
    with process:
        assert address.startswith("http://127.0.0.1:")
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == 130
    assert not list(Path(tmp_path, "tmp").glob("flowaudio-*"))
