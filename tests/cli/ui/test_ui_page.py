"""The page of `gatrack ui`, in Chromium and in Firefox."""

import contextlib
import socket
import sqlite3
from pathlib import Path

import click
import cv2
import numpy as np
import pytest
from selenium.webdriver import Keys
from ui_browser import WINDOW, Page, chromium, firefox
from ui_process import Ui, unique_copy, write_video

from clips import mean_iou, without
from gatrack import Box, RunLengths
from gatrack_cli.ui import cli
from gatrack_server.transport.servicer import TrackerServicer
from harness import Served, eventually
from relay import Relay


@pytest.fixture(scope="module", params=[chromium, pytest.param(firefox, marks=pytest.mark.slow)])
def browser(request, tmp_path_factory):
    downloads = tmp_path_factory.mktemp("downloads")
    with request.param(downloads) as driver:
        yield Page(driver, downloads)


@pytest.fixture
def page(browser):
    yield browser
    faults = browser.faults()
    browser.driver.get("about:blank")
    assert faults == []


@pytest.fixture(scope="module")
def relay(process):
    """Lets a test take the tracking server away, or swap it."""
    with Relay(process.address) as relay:
        yield relay


@pytest.fixture(scope="module")
def shared_ui(tmp_path_factory, relay):
    with Ui(tmp_path_factory.mktemp("ui"), "--server", relay.address) as ui:
        yield ui


@pytest.fixture(scope="module")
def video(tmp_path_factory, clip):
    """24 frames, of which the last 8 have no ball."""
    gone = map(without, clip.frames[16:24], clip.ball[16:24])
    return write_video(tmp_path_factory.mktemp("video") / "clip é.mp4", [*clip.frames[:16], *gone])


@pytest.fixture
def ui(shared_ui, video, tmp_path):
    """On a project of its own, which the page has not opened yet."""
    shared_ui.upload(unique_copy(video, tmp_path))
    shared_ui.settled()
    return shared_ui


@contextlib.contextmanager
def stored_project(ui):
    """The project's file, to set up what tracking would not give on demand."""
    eventually(lambda: ui.ask("/leave", "POST") is None and not ui.holds_files())
    path = ui.folder / "projects" / f"{ui.key}.sqlite"
    with contextlib.closing(sqlite3.connect(path)) as project, project:
        yield project.execute


def labels(ui):
    return [target["label"] for target in ui.ask()["targets"]]


def test_mark_track_correct_reload_and_export(page, ui, clip):
    page.open(ui.video_url)
    assert ui.token not in page.driver.current_url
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
    page.shows(ui.ask("/doubts")[0][0])

    page.press(Keys.DOWN)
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
    saved = page.downloads / "clip é.csv"
    page.until(lambda: saved.exists() and saved.read_bytes() == ui.ask("/export/csv"))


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
            window.held = null;
            window.fetch = (...request) => fetchNow(...request).then(async (response) => {
                await new Promise((resolve) => setTimeout(resolve, [70, 5, 30][calls++ % 3]));
                await window.held;
                return response;
            });
            window.paints = [];
            (await load('/store.js')).onChange(() => {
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

        # A box belongs to the frame in sight, not to one that is on its way.
        page.script("window.held = new Promise((go) => addEventListener('pointerup', go))")
        page.press(Keys.HOME)
        page.draw(box := Box(300, 20, 60, 50))
        assert ui.boxes(1) == {9: pytest.approx(box, abs=1)}


def test_labels_take_letters_outlive_a_reload_and_are_undone_alone(page, ui, clip):
    ui.mark(0, clip.ball[0])
    ui.mark(0, clip.fish[0])
    ui.track()
    tracked = ui.boxes(0), ui.boxes(1)
    page.open(ui.video_url)
    page.press(Keys.DOWN, Keys.RIGHT)
    with page.acting(None) as actions:
        actions.double_click(page("#targets li:last-child input"))
    page.press("deex", Keys.BACKSPACE, "r", Keys.ENTER)
    assert labels(ui) == ["", "deer"]
    page.press("l", "elk", Keys.ESCAPE, "l", "eel")
    page.driver.refresh()
    page.shows(1)
    page.until(lambda: page("#targets .selected input").get_attribute("value") == "eel")
    for label in "deer", "":
        page.press("z", holding=Keys.CONTROL)
        assert labels(ui) == ["", label]
    assert (ui.boxes(0), ui.boxes(1)) == tracked
    assert page("#frame").get_attribute("value") == "1"

    # Neither a new row nor leaving the video cuts the typing short.
    page.press("l", "sea")
    ui.mark(0, Box(5, 5, 20, 20))
    page.until(lambda: page("#targets li:nth-child(3)"))
    page.press("l")
    page.script("location.hash = ''")
    page.until(lambda: labels(ui) == ["", "seal", ""])


def test_a_box_drawn_over_the_selected_one_replaces_it_and_handles_adjust_it(page, ui):
    ui.mark(0, old := Box(200, 100, 90, 90))
    page.open(ui.video_url)
    page.press(Keys.DOWN)
    for start, end, expected in [
        ((197, 97), (284, 184), (197, 97, 87, 87)),  # From a corner.
        ((293, 193), (206, 106), (206, 106, 87, 87)),
        ((200, 115), (280, 195), (200, 115, 80, 80)),  # From an edge.
        ((210, 110), (282, 182), (210, 110, 72, 72)),  # From inside.
        ((200, 100), (220, 125), (220, 125, 70, 65)),  # Resized.
        ((290, 145), (230, 150), (200, 100, 30, 90)),
        ((245, 145), (345, 165), (300, 120, 90, 90)),  # Moved.
    ]:
        page.drag(start, end)
        assert (ui.boxes(0), ui.boxes(1)) == ({0: pytest.approx(expected, abs=1)}, {})
        page.press("z", holding=Keys.CONTROL)
    page.draw(part := Box(210, 110, 25, 25))
    assert (ui.boxes(0), ui.boxes(1)) == ({0: old}, {0: pytest.approx(part, abs=1)})


def test_doubts_select_their_target_wrap_and_show_just_under_the_threshold(page, ui, clip):
    ui.mark(0, clip.ball[0])
    ui.mark(0, clip.fish[0])
    with stored_project(ui) as execute:
        for mark, unsure in (1, [9]), (2, [4, 9]):
            for frame in range(1, 24):
                row = mark, frame, 0.497 if frame in unsure else 0.9
                execute("INSERT INTO results VALUES (?, ?, ?, 50, 50, 20, 20, NULL)", row)
    page.open(ui.video_url)
    page.until(lambda: (abs(page.canvas("#timeline") - (36, 191, 251)) < 30).all(2).any())
    for key, frame, target in ("d", 4, 1), ("d", 9, 0), ("d", 9, 1), ("d", 4, 1), ("D", 9, 1):
        page.press(key, holding=Keys.SHIFT if key == "D" else None)
        page.shows(frame)
        page.wait(f"#targets [data-id='{target}'].selected .unsure", "0.49")


def test_name_tags_cover_no_neighbour(page, ui):
    boxes = [Box(250 + 44 * column, 120 + 44 * row, 40, 40) for row in (0, 1) for column in (0, 1)]
    for box in boxes:
        ui.ask(f"/targets/{ui.mark(0, box)}", "PUT", label="a rather long label")
    page.open(ui.video_url)
    page.painted()
    drawn = page.canvas("#stage")
    page.press("h")
    changed = (page.canvas("#stage") != drawn).any(2)
    scale, left, top = page.script("return Object.values(stage.placement())")
    for box in boxes:
        x0, y0, x1, y1 = (np.multiply(box.xyxy, scale) + [left, top] * 2).astype(int)
        assert not changed[y0 + 4 : y1 - 4, x0 + 4 : x1 - 4].any()
        changed[y0 - 4 : y1 + 4, x0 - 4 : x1 + 4] = False
    assert changed.sum() > 4 * 100 * 18


def test_a_narrow_window_keeps_every_control_and_dialogs_close(page, ui, clip):
    ui.ask(f"/targets/{ui.mark(0, clip.ball[0])}", "PUT", label="a long label " * 7)
    page.open(ui.video_url)

    def cut_off(selector):
        return page.script(
            """return [...document.querySelectorAll(arguments[0])].filter((control) => {
                const {left, right, top, bottom} = control.getBoundingClientRect();
                return ![left + 3, right - 3].every((x) =>
                    control.contains(document.elementFromPoint(x, (top + bottom) / 2)));
            }).map((control) => control.outerHTML)""",
            selector,
        )

    try:
        page.driver.set_window_size(360, 800)
        page.until(lambda: page.script("return innerWidth") <= 500)
        assert cut_off(":is(header, main, footer) :is(button, a, input, canvas)") == []
        # No browser's window is as narrow as a phone.
        page.script("document.body.style.width = '340px'")
        assert cut_off(":is(header, main, footer) :is(button, a, input, canvas)") == []
        assert page.script("return document.body.scrollWidth") == 340
        assert page("#stage").size["width"] >= 340
        for name in "export", "help":
            with page.acting(None) as actions:
                actions.double_click(page(f"[data-do={name}]"))
            assert cut_off(f"#{name} button") == []
            page(f"#{name} .close").click()
            assert not page(f"#{name}").is_displayed()
    finally:
        page.driver.set_window_size(*WINDOW)


def test_a_slow_model_shows_progress_and_a_run_outlasts_its_server(
    page, ui, clip, relay, process, gate, monkeypatch
):
    probes, get_info = [], TrackerServicer._get_info

    async def counted(*arguments):
        probes.append(gate.reached.is_set())
        return await get_info(*arguments)

    monkeypatch.setattr(TrackerServicer, "_get_info", counted)
    with Served.start() as slow, contextlib.ExitStack() as cleanup:
        cleanup.callback(gate.opened.set)
        cleanup.callback(relay.cut, process.address)
        relay.cut(slow.server.address)
        gate.close_after(3)
        ui.mark(0, clip.fish[0])
        page.open(ui.video_url)
        (button := page("[data-do=track]")).click()
        page.wait("[data-do=track]", "Stop")
        # The second half of a double click, which a real one would have to time.
        second = "new MouseEvent('click', {detail: 2, bubbles: true})"
        page.script(f"arguments[0].dispatchEvent({second})", button)
        assert gate.reached.wait(60)
        page.until(lambda: probes.count(True) >= 2)
        page.wait("#progress", "Tracking, 20 frames left")
        assert not page("#banner").is_displayed()

        with socket.socket() as dead:
            dead.bind(("127.0.0.1", 0))
            relay.cut(f"127.0.0.1:{dead.getsockname()[1]}")
            page.wait("#banner", f"paused: cannot reach the server at {relay.address}.")
            page.wait("#progress", "Paused, 20 frames left")
    page.wait("#progress", "All tracked")
    assert not page("#banner").is_displayed()
    assert mean_iou(ui.boxes().values(), clip.fish[:24]) > 0.7


def test_a_failed_run_or_export_gives_its_cause(page, ui, clip):
    ui.mark(0, clip.ball[0])
    with stored_project(ui) as execute:
        execute("UPDATE results SET mask = x'00'")
    page.open(ui.video_url, frame=None)
    page.wait("#toast", "decompressing")
    page.script("(await load('/player.js')).seek(1)")
    page.shows(1)
    page.press(Keys.ENTER)
    page.wait("#banner", "decompressing")
    page.wait("#progress", "23 frames to track")
    page.press("x", Keys.ENTER)
    page.wait("#export-note", "The export failed")
    assert "decompressing" in page("#export-note").text


def test_a_video_that_ends_early_is_not_called_all_tracked(page, shared_ui, clip, tmp_path):
    path = write_video(tmp_path / "cut.mkv", clip.frames[:20])
    path.write_bytes(path.read_bytes()[:-2000])
    shared_ui.upload(path)
    shared_ui.mark(0, clip.fish[0])
    shared_ui.track()
    page.open(shared_ui.video_url)
    page.wait("#progress", "as far as the video could be read")
    page.wait("#banner", "cut.mkv is damaged")


def test_deleted_frames_are_explained_once(page, ui, tmp_path):
    page.open(ui.video_url)
    (ui.folder / "frames").rename(tmp_path / "bin")
    page.wait("#banner", "decoded frames of clip é.mp4 are gone")
    page.wait("#recent", "clip é.mp4")
    assert page.script("return [store.key, store.video, store.offline]") == [None, None, False]


def test_choosing_leaving_and_removing_a_video(page, shared_ui, video, clip, tmp_path):
    (notes := tmp_path / "notes.mp4").write_text("no video")
    chosen = unique_copy(video, tmp_path).rename(tmp_path / "<i>.mp4")
    page.open(shared_ui.url, frame=None)
    page("#file").send_keys(str(notes))
    page.wait("#toast", "cannot open notes.mp4 as a video")
    private = write_video(tmp_path / "private.ts", clip.frames[:3])
    playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{private}\n#EXT-X-ENDLIST\n"
    (tmp_path / "list.m3u8").write_text(playlist)
    page("#file").send_keys(str(tmp_path / "list.m3u8"))
    page.wait("#toast", "list.m3u8")
    page.wait("#toast", "is not followed")
    assert page.script("return store.key") is None
    page("#file").send_keys(str(chosen))
    page.shows(0)
    page.draw(clip.ball[0])
    key = shared_ui.key = page.script("return store.key")
    shared_ui.settled()
    assert shared_ui.holds_files()
    page("header a").click()
    page.until(lambda: not shared_ui.holds_files())
    page.wait("#recent li", "<i>.mp4")
    page("#recent a").click()
    page.wait("#progress", "23 frames to track")
    page("header a").click()
    page.wait("#recent li", "<i>.mp4")
    page("#recent button").click()
    page.until(lambda: key not in page("#recent").get_attribute("innerHTML"))
    assert not (shared_ui.folder / "frames" / key).exists()
    page("#file").send_keys(str(chosen))
    page.wait("#progress", "23 frames to track")


def test_after_a_restart_the_new_address_lets_a_run_go_on(
    page, video, clip, tmp_path, serve, gate, monkeypatch
):
    gate.close_after(3)
    with Ui(tmp_path, video, "--server", serve().server.address) as ui:
        ui.settled()
        ui.mark(0, clip.fish[0])
        page.open(ui.url)
        page.press(Keys.ENTER)
        page.wait("#progress", "Tracking")
    page.wait("#banner", "gatrack ui is not answering")
    gate.opened.set()
    with ui:
        page.wait("#banner", "needs the address that gatrack ui printed")
        old_tab = page.driver.current_window_handle
        page.driver.switch_to.new_window("tab")
        monkeypatch.setattr(click, "launch", lambda path: page.driver.get(Path(path).as_uri()))
        cli._launch(ui.url, tmp_path)
        page.wait("#name", video.name)
        page.driver.close()
        page.driver.switch_to.window(old_tab)
        page.wait("#progress", "All tracked")
        assert not page("#banner").is_displayed()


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
        page.press(Keys.ENTER)
        page.wait("#progress", "1 frame to track")
        assert ui.boxes()[1] == pytest.approx(clip.ball[1], abs=1)
