"""The page of `gatrack ui`, in Chromium."""

import base64
import contextlib
import os
import shutil

import cv2
import numpy as np
import pytest
from selenium import webdriver
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.support.wait import WebDriverWait
from test_ui import Ui, write_video

from clips import mean_iou, without
from gatrack import Box, RunLengths
from harness import Served


class Page:
    def __init__(self, driver):
        self.driver = driver

    @classmethod
    @contextlib.contextmanager
    def start(cls, downloads):
        browser, driver = shutil.which("chromium"), shutil.which("chromedriver")
        if not (browser and driver):
            pytest.skip("needs chromium and chromedriver on PATH (Debian: chromium-driver)")
        options = webdriver.ChromeOptions()
        options.binary_location = browser
        flags = "headless disable-gpu disable-quic no-first-run disable-background-networking"
        flags += " disable-component-update disable-sync no-proxy-server window-size=1280,860"
        flags += " no-sandbox" if os.geteuid() == 0 else ""
        for flag in flags.split():
            options.add_argument(f"--{flag}")
        options.add_experimental_option("prefs", {"download.default_directory": str(downloads)})
        options.set_capability("goog:loggingPrefs", {"browser": "SEVERE"})
        with webdriver.Chrome(options, webdriver.ChromeService(driver)) as running:
            yield cls(running)

    def __call__(self, selector):
        return self.driver.find_element("css selector", selector)

    def script(self, body, *arguments):
        """With the page's own modules at hand."""
        modules = "const {store} = await import('/store.js'), stage = await import('/stage.js');"
        return self.driver.execute_script(f"{modules} {body}", *arguments)

    def until(self, condition):
        WebDriverWait(self.driver, 60, 0.05).until(lambda _: condition())

    def canvas(self, selector):
        url = self.script("return arguments[0].toDataURL()", self(selector))
        data = np.frombuffer(base64.b64decode(url.split(",")[1]), np.uint8)
        return cv2.imdecode(data, cv2.IMREAD_COLOR).astype(int)

    def wait(self, selector, text):
        self.until(lambda: text in self(selector).text)

    def shows(self, frame):
        self.until(lambda: self("#stage").get_attribute("data-frame") == str(frame))

    def open(self, url, frame=0):
        self.driver.get("about:blank")
        self.driver.get(url)
        self.shows(frame)

    def press(self, *keys, holding=None):
        with self.acting(holding) as actions:
            actions.send_keys(*keys)

    def go(self, frame):
        self("#frame").click()
        self.press(str(frame), Keys.ENTER)
        self.shows(frame)

    def drag(self, *points, holding=None):
        """Through points of the frame. One point is a click."""
        scale, left, top = self.script(
            "const {scale, left, top} = stage.placement();"
            "return [scale, left, top + document.querySelector('#stage').offsetTop]"
        )
        with self.acting(holding) as actions:
            pointer = actions.w3c_actions.pointer_action
            for index, (x, y) in enumerate(points):
                pointer.move_to_location(round(left + x * scale), round(top + y * scale))
                actions.w3c_actions.key_action.pause()
                if index == 0:
                    actions.click_and_hold()
            actions.release()

    def draw(self, box, **options):
        self.drag(box.xyxy[:2], box.xyxy[2:], **options)

    @contextlib.contextmanager
    def acting(self, key):
        actions = ActionChains(self.driver, duration=0)
        yield actions.key_down(key) if key else actions
        (actions.key_up(key) if key else actions).perform()
        self.until(lambda: not self.script("return store.saving"))


@pytest.fixture(scope="module")
def downloads(tmp_path_factory):
    return tmp_path_factory.mktemp("downloads")


@pytest.fixture(scope="module")
def browser(downloads):
    with Page.start(downloads) as page:
        yield page


@pytest.fixture
def page(browser):
    yield browser
    browser.driver.get("about:blank")
    # Script errors and breaches of the content policy. Refused requests have their messages.
    assert [line for line in browser.driver.get_log("browser") if line["source"] != "network"] == []


@pytest.fixture
def ui(page, process, clip, tmp_path):
    """On 24 frames, of which the last 8 have no ball."""
    gone = map(without, clip.frames[16:24], clip.ball[16:24])
    video = write_video(tmp_path / "clip é.mp4", [*clip.frames[:16], *gone])
    with Ui(tmp_path, video, "--server", process.address) as ui:
        ui.settled()
        page.open(ui.url)
        yield ui


def test_mark_track_correct_reload_and_export(page, ui, clip, downloads):
    page.drag((100, 110))
    page.wait("#toast", "--model accurate")
    page.draw(clip.ball[0])
    page.press("l", label := "<b>=ex</b>", Keys.ENTER)
    page.draw(clip.fish[0])
    page.press(Keys.ENTER)
    page.wait("#progress", "All tracked")
    page.shows(23)
    fish = ui.boxes(1)
    assert fish[0] == pytest.approx(clip.fish[0], abs=1)
    assert mean_iou(fish.values(), clip.fish[:24]) > 0.7
    page.wait("#targets li", "lost")

    def columns_marked_lost():
        return np.flatnonzero((page.canvas("#timeline") == (36, 31, 91)).all(2).any(0))

    page.until(lambda: len(columns_marked_lost()))
    assert columns_marked_lost()[0] > page("#timeline").size["width"] * 16 / 24
    page.press(Keys.HOME, "d")
    page.shows(ui.ask("/doubts")[0])

    page.go(8)
    x, y = fish[8].xyxy[2:]
    page.drag((x, y), (x + 20, y + 10))
    assert ui.boxes(1)[8] == pytest.approx(np.add(fish[8], (0, 0, 20, 10)), abs=1)
    page.wait("#progress", "15 frames to track")
    page.driver.refresh()
    page.shows(8)
    page.wait("#targets .selected", "marked")
    assert page("#targets input").get_attribute("value") == label
    page.press("z", holding=Keys.CONTROL)
    assert ui.boxes(1) == fish

    page.press(Keys.RIGHT)
    page.shows(9)
    page.press("e")
    assert list(ui.boxes(1)) == list(range(9))
    page.press("x")
    page("[data-format=csv]").click()
    page.until((downloads / "clip é.csv").exists)
    assert (downloads / "clip é.csv").read_bytes() == ui.ask("/export/csv")


def test_boxes_sit_on_their_own_frame_while_scrubbing_on_a_slow_link(page, process, tmp_path):
    """A white square jumps between frames. Each paint must have it inside the drawn box."""
    (images := tmp_path / "images").mkdir()
    boxes = [Box(20 + 60 * (index * 3 % 10), 150, 40, 40) for index in range(10)]
    for index, (x, y, width, height) in enumerate(boxes):
        frame = np.zeros((360, 640, 3), np.uint8)
        frame[y + 5 : y + height - 5, x + 5 : x + width - 5] = 255
        cv2.imwrite(str(images / f"{index}.png"), frame)
    with Ui(tmp_path, images, "--server", process.address) as ui:
        ui.settled()
        for index, box in enumerate(boxes):
            ui.mark(index, box, 0 if index else None)
        page.open(ui.url)
        page.script(
            """const fetchNow = fetch, canvas = document.querySelector('#stage');
            let calls = 0;
            window.fetch = (...request) => fetchNow(...request).then((response) =>
                new Promise((resolve) => setTimeout(resolve, [70, 5, 30][calls++ % 3], response)));
            window.paints = [];
            (await import('/store.js')).onChange(() => {
                const {scale, left, top} = stage.placement();
                const row = canvas.getContext('2d')
                    .getImageData(0, top + 170 * scale, canvas.width, 1).data;
                const middle = (isWanted) => {
                    const xs = [...Array(canvas.width).keys()]
                        .filter((x) => row[4 * x + 1] > 150 && isWanted(row[4 * x]));
                    return ((xs[0] + xs.at(-1)) / 2 - left) / scale;
                };
                paints.push([middle((red) => red > 230), middle((red) => red < 100)]);
            });"""
        )
        with page.acting(None) as actions:
            actions.move_to_element_with_offset(page("#timeline"), -450, -35).click_and_hold()
            for _ in range(20):
                actions.move_by_offset(50, 0).pause(0.03)
            actions.release()
        page.shows(9)
        pictures, drawn = zip(*page.script("return paints"), strict=True)
        assert len(set(pictures)) > 3
        assert drawn == pytest.approx(pictures, abs=2)

        # Play starts again from the first frame, and ends on the last.
        page.script("paints.length = 0")
        page.press(Keys.SPACE)
        page.until(lambda: page.script("return paints.length > 2 && !store.playing"))
        page.shows(9)
        assert min(page.script("return paints"))[0] == pytest.approx(40, abs=2)

        page.driver.set_network_conditions(latency=700, throughput=1e9)
        page.press(Keys.HOME)
        page.draw(box := Box(300, 20, 60, 50))
        page.driver.delete_network_conditions()
        assert ui.boxes(1) == {9: pytest.approx(box, abs=1)}


def test_choosing_files_and_carrying_on_after_a_restart(page, process, clip, tmp_path):
    (notes := tmp_path / "notes.mp4").write_text("no video")
    video = write_video(tmp_path / "<i>.mp4", clip.frames[:6])
    with Ui(tmp_path, "--server", process.address) as ui:
        page.driver.get(ui.url)
        page("#file").send_keys(str(notes))
        page.wait("#toast", "cannot open notes.mp4 as a video")
        page("#file").send_keys(str(video))
        page.shows(0)
        page.draw(clip.ball[0])
    page.wait("#banner", "not answering")
    with ui:
        page.until(lambda: not page("#banner").is_displayed())
        page("header a").click()
        page.wait("#recent", "<i>.mp4")
        page("#recent a").click()
        page.wait("#progress", "5 frames to track")
        page("[data-do=track]").click()
        page.wait("#progress", "All tracked")


def test_clicks_give_masks_and_a_server_that_is_gone_is_named(page, small_sam, clip, tmp_path):
    video = write_video(tmp_path / "clip.mp4", clip.frames[:3])
    serving = contextlib.ExitStack()
    server = serving.enter_context(Served.start(model=str(small_sam))).server
    with serving, Ui(tmp_path, video, "--server", server.address) as ui:
        page.open(ui.url)
        ui.settled()
        plain = page.canvas("#stage")
        page.drag((100, 110))
        page.drag((300, 200), holding=Keys.ALT)
        [mark] = ui.ask()["targets"][0]["marks"]
        assert np.allclose(
            [mark["positive"], mark["negative"]], [[[100, 110]], [[300, 200]]], atol=1
        )

        counts, scale, left, top = page.script(
            "const {scale, left, top} = stage.placement();"
            "return [store.shown.objects[0].mask, scale, left, top]"
        )
        mask = RunLengths(640, 360, tuple(counts)).decode()
        rows, columns = (np.arange(360) + 0.5) * scale + top, (np.arange(640) + 0.5) * scale + left
        tinted = (page.canvas("#stage") != plain).any(2)[rows.astype(int)][:, columns.astype(int)]
        assert tinted[mask].mean() > 0.99 > 0.5 > tinted[~mask].mean()

        page.press(Keys.ENTER)
        page.shows(2)
        page.wait("#progress", "All tracked")
        page.go(1)
        assert page.script("return store.shown.objects[0].mask")

        serving.close()
        page.draw(clip.ball[1], holding=Keys.SHIFT)
        page.press(Keys.ENTER)
        page.wait("#banner", server.address)
        assert ui.boxes()[1] == pytest.approx(clip.ball[1], abs=1)
