"""Headless Chromium, driven over WebDriver. It can resolve no name, so it reaches only addresses on loopback."""

import base64
import json
import os
import shutil
import signal
import subprocess
import urllib.request

from sublet.host import processes
from tests.support.cluster import http, until
from tests.support.needs import need_program

ENTER, ESCAPE = "\ue007", "\ue00c"
_FLAGS = [
    *(
        "--headless",
        "--no-sandbox",
        "--disable-gpu",
        "--disable-dev-shm-usage",
        "--no-zygote",
        "--hide-scrollbars",
    ),
    *("--disable-background-networking", "--disable-component-update", "--disable-sync", "--no-first-run"),
    *(
        "--no-proxy-server",
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        "--window-size=1280,900",
    ),
]


class Browser:
    def __init__(self, folder):
        need_program("chromium", "chromium")
        need_program("chromedriver", "chromium-driver")
        self._driver = subprocess.Popen(
            ["chromedriver", "--port=0"],
            env=os.environ | dict.fromkeys(["HOME", "XDG_CONFIG_HOME", "XDG_CACHE_HOME"], str(folder)),
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
            preexec_fn=processes.stop_with_parent,
        )
        port = next(line for line in self._driver.stdout if "successfully" in line).split()[-1].rstrip(".")
        self._url = f"http://127.0.0.1:{port}/session"
        # Over a pipe, the browser exits when its driver does.
        flags = [*_FLAGS, f"--user-data-dir={folder / 'profile'}", "--remote-debugging-pipe"]
        wanted = {
            "goog:chromeOptions": {"binary": shutil.which("chromium"), "args": flags},
            "goog:loggingPrefs": {"browser": "SEVERE"},
        }
        self._url += "/" + self._ask("", {"capabilities": {"alwaysMatch": wanted}})["sessionId"]

    def close(self):
        try:
            request = urllib.request.Request(self._url, method="DELETE")
            urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).close()
        finally:
            os.killpg(self._driver.pid, signal.SIGKILL)
            self._driver.communicate()

    def _ask(self, path, body=None):
        status, reply = http(self._url + path, body)
        assert status == 200, json.dumps(reply)[:600]
        return reply["value"]

    def open(self, url):
        self._ask("/url", {"url": url})

    def evaluate(self, expression, *arguments):
        return self._ask("/execute/sync", {"script": f"return {expression}", "args": arguments})

    def texts(self, selector):
        """What a person sees in each element that matches."""
        script = "[...document.querySelectorAll(arguments[0])].filter(it => it.checkVisibility()).map(it => it.innerText)"
        return [" ".join(text.split()) for text in self.evaluate(script, selector)]

    def until_text(self, selector, *words):
        def find():
            seen[:] = self.texts(selector)
            return next((text for text in seen if all(word in text for word in words)), None)

        seen = []
        return until(find, (selector, words, seen))

    def _element(self, selector):
        until(lambda: self.texts(selector), selector)
        (element,) = self._ask("/element", {"using": "css selector", "value": selector}).values()
        return f"/element/{element}"

    def click(self, selector):
        self._ask(f"{self._element(selector)}/click", {})

    def type(self, selector, keys):
        self._ask(f"{self._element(selector)}/value", {"text": keys})

    def errors(self):
        """The scripts' errors and breaches of the page's policy, since the last call."""
        return [
            it["message"] for it in self._ask("/se/log", {"type": "browser"}) if it["source"] != "network"
        ]

    def devtools(self, command, **parameters):
        return self._ask("/goog/cdp/execute", {"cmd": command, "params": parameters})

    def screenshot(self, path):
        path.write_bytes(base64.b64decode(self._ask("/screenshot")))
