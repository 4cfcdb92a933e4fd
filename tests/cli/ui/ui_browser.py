"""A real browser on the page of `gatrack ui`."""

import base64
import contextlib
import os
import shutil

import cv2
import numpy as np
import pytest
from selenium import webdriver
from selenium.common import StaleElementReferenceException
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.support.wait import WebDriverWait

from tools import tool

WINDOW = 1280, 860
# Runs before each page's own scripts. In Firefox, a test's `import` would give second copies.
PRELUDE = """() => {
    window.load = (path) => import(new URL(path, location).href);
    window.faults = [];
    for (const kind of ['error', 'unhandledrejection', 'securitypolicyviolation'])
        addEventListener(kind, (event) => faults.push(`${event.message ?? event.reason ?? kind}`));
}"""


def installed(*names):
    path = next(filter(None, map(shutil.which, names)), None)
    return path or pytest.skip(f"needs {names[0]} on PATH; see docs/development.md")


def chromium(downloads):
    options = webdriver.ChromeOptions()
    options.binary_location = installed("chromium")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking"
    flags += " disable-component-update disable-sync no-proxy-server"
    flags += " no-sandbox" if os.geteuid() == 0 else ""
    for flag in flags.split():
        options.add_argument(f"--{flag}")
    options.add_experimental_option("prefs", {"download.default_directory": str(downloads)})
    options.set_capability("goog:loggingPrefs", {"browser": "SEVERE"})
    driver = webdriver.Chrome(options, webdriver.ChromeService(installed("chromedriver")))
    driver.execute_cdp_cmd("Page.addScriptToEvaluateOnNewDocument", {"source": f"({PRELUDE})()"})
    return driver


def firefox(downloads):
    options = webdriver.FirefoxOptions()
    options.binary_location = installed("firefox-esr", "firefox")
    options.add_argument("--headless")
    for name, value in {
        "browser.download.folderList": 2,
        "browser.download.dir": str(downloads),
        "browser.download.alwaysOpenPanel": False,
        "network.proxy.type": 0,
        # Or each page that is opened starts a process.
        "fission.autostart": False,
        "dom.ipc.processPrelaunch.enabled": False,
        "dom.ipc.keepProcessesAlive.web": 1,
        "browser.tabs.remote.useCrossOriginOpenerPolicy": False,
    }.items():
        options.set_preference(name, value)
    options.enable_bidi = True
    driver = webdriver.Firefox(options, webdriver.FirefoxService(tool("geckodriver")))
    driver.script.pin(PRELUDE)
    return driver


class Page:
    def __init__(self, driver, downloads):
        self.driver, self.downloads = driver, downloads
        driver.set_window_size(*WINDOW)

    def __call__(self, selector):
        return self.driver.find_element("css selector", selector)

    def script(self, body, *arguments):
        """With the page's own modules at hand."""
        modules = "const {store} = await load('/store.js'), stage = await load('/stage.js');"
        return self.driver.execute_script(
            f"return (async () => {{ {modules} {body} }})()", *arguments
        )

    def until(self, condition):
        stale = [StaleElementReferenceException]
        WebDriverWait(self.driver, 60, 0.1, stale).until(lambda _: condition())

    def painted(self):
        self.script("await new Promise(requestAnimationFrame)")

    def faults(self):
        """Script errors and breaches of the content policy. Refused requests have messages."""
        faults = self.driver.execute_script("return window.faults ?? []")
        if self.driver.name == "firefox":  # Its driver gives no log.
            return faults
        return faults + [x for x in self.driver.get_log("browser") if x["source"] != "network"]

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
        if frame is not None:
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
        self.painted()
