"""The page at `/`, in a real browser, and its snippets in a real shell and Python."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import suppress

import pytest
from hosts import hosting
from support import eventually, pushed, serving, variant, write

import kerndex
from kerndex.formats.artifact import FetchedArtifact
from kerndex.service.catalogue.snippets import snippets

HOSTILE = '<img src=x onerror="window.broken = 1"></p><script>window.broken = 1</script> &amp; ü'


@pytest.fixture(scope="module")
def browser():
    webdriver = pytest.importorskip("selenium.webdriver")
    if not (shutil.which("chromium") and shutil.which("chromedriver")):
        pytest.skip("chromium or chromedriver is not installed")
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    quiet = ["background-networking", "component-update", "sync", "quic", "gpu", "dev-shm-usage"]
    for flag in ("headless", "no-first-run", "no-proxy-server", *(f"disable-{each}" for each in quiet)):
        options.add_argument(f"--{flag}")
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    if os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        yield driver


class Page:
    def __init__(self, browser, url):
        self.browser = browser
        browser.get("about:blank")
        browser.get_log("browser")
        browser.get(url)

    def __call__(self, selector):
        return eventually(
            lambda: [e for e in self.browser.find_elements("css selector", selector) if e.is_displayed()]
        )[0]

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].filter(e => e.offsetParent).map(e => e.innerText)"
        return self.browser.execute_script(script, selector)

    def shows(self, selector, expected):
        with suppress(AssertionError):
            eventually(lambda: self.texts(selector) == expected, 10)
        assert self.texts(selector) == expected


def test_searching_and_reading_a_kernel(browser, server, registry):
    page = Page(browser, server.url)
    eventually(lambda: "cpu" in page.texts("#workers td"))
    page("#search").send_keys("WRITE test")
    page.shows("#results .name", ["test.write.v1", "test.write.v2"])
    page("#search").send_keys("\ue015")  # The down arrow.
    browser.switch_to.active_element.send_keys("\n")
    page.shows(".versions a", ["v2 (latest)", "v1"])
    page(".versions a").click()
    page.shows("h1", ["test.write.v2"])
    page("#search").clear()
    page("#search").send_keys("demo.saxpy.v1\n")
    page.shows("h1", ["demo.saxpy.v1"])
    page.shows("#kernel dd", ["x: in f32[n]\ny: inout f32[n]\nn: u32\na: f32", "n: max 1,073,741,824"])
    saxpy = registry.artifacts("demo.saxpy")
    page.shows("#kernel td:nth-child(2)", [each.arch for each in saxpy])
    assert page.texts("#kernel td:nth-child(3)")[0] == f"{saxpy[0].size / 1024:.1f}\xa0KiB"
    browser.set_permissions("clipboard-read", "granted")
    page("figure button").click()
    page.shows("figure:first-of-type button", ["Copied"])
    assert browser.execute_async_script("navigator.clipboard.readText().then(arguments[0])") == page.texts("pre")[0]
    browser.back()
    page.shows("h1", ["test.write.v2"])
    loaded = browser.execute_script("return performance.getEntriesByType('resource').map(entry => entry.name)")
    assert {name.startswith(f"{server.url}/v1/") for name in loaded} == {True}
    assert browser.get_log("browser") == []


def test_a_token_is_asked_for_and_the_snippets_run_without_showing_it(browser, registry_path, tmp_path):
    with serving(registry_path, KERNDEX_TOKEN="s3cret") as server:
        assert b"demo" not in server.request("/").body
        page = Page(browser, f"{server.url}/#demo.matmul.v1")
        page("#token").send_keys("wrong\n")
        page.shows("#wrong", ["That is not this server's token."])
        page("#token").send_keys("s3cret\n")
        page.shows("h1", ["demo.matmul.v1"])
        browser.refresh()
        page.shows("h1", ["demo.matmul.v1"])
        assert "s3cret" not in browser.page_source + browser.current_url
        here, there, launch, download = page.texts("pre")

        def run(*command):
            return subprocess.check_output(
                command, cwd=tmp_path, env=os.environ | {"KERNDEX_TOKEN": "s3cret"}, text=True
            )

        assert run(sys.executable, "-c", here) == run(sys.executable, "-c", there) != ""
        assert json.loads(run("sh", "-c", launch))["outputs"] == {"c": [[4] * 4] * 4}
        run("sh", "-c", download)
        payloads = [bytes(each.payload) for each in kerndex.open(registry_path).artifacts("demo.matmul")]
        assert [each.read_bytes() for each in sorted(tmp_path.iterdir())] == payloads
        page("#forget").click()
        page("#token")


@pytest.mark.usefixtures("publisher")
def test_what_a_registry_says_stays_text_and_pushes_show_up(browser, tmp_path):
    with serving(tmp_path / "<b>.kdx", "--create") as server:
        page = Page(browser, f"{server.url}/#{HOSTILE}")
        page.shows("#nothing", ["There are no kernels yet."])
        assert "there is no kernel" in page("#kernel .bad").text
        pushed(server, (b"x", {"doc": HOSTILE, "entry": "<i>k</i>", "format": "metal_msl"}))
        page("#results a").click()
        page.shows(".doc", [HOSTILE])
        page.shows("#summary", ["<b>.kdx · 1 key"])
        assert "<i>k</i>" in page.texts("#kernel td")
        pushed(server, (b"x", {"version": 2}))
        page.shows(".versions a", ["v2 (latest)", "v1"])
        page("#search").send_keys(HOSTILE)
        page.shows("#nothing", ["No kernel matches."])
        assert browser.execute_script("return [window.broken, document.querySelector('img, i, b')]") == [None, None]
        (tmp_path / "<b>.kdx").write_text("damaged")
        assert "the earlier one is still served" in page("#trouble").text
    page.shows("#trouble", ["The server does not answer."])


def test_a_long_list_comes_in_pages_behind_a_proxy_with_a_path(browser, tmp_path):
    formats = ("cuda_cubin", "cuda_ptx", "metal_msl")
    write(tmp_path / "k.kdx", *((b"x", {"target": f"k{i:03}", "format": f}) for i in range(60) for f in formats))

    def under_a_path(request):
        request.path = request.path.removeprefix("/tools/kernels")
        del request.headers["Sec-Fetch-Site"]
        request.relay(server.port)

    with serving(tmp_path / "k.kdx") as server, hosting(under_a_path) as proxy:
        page = Page(browser, f"{proxy.url}/tools/kernels/#k007")
        page.shows("#results .name", [f"k{i:03}.v1" for i in range(34)])
        page("#more").click()
        page.shows("#results .faint", [" · ".join(formats)] * 60)
        assert page.texts("#more") == []
        assert f'"{proxy.url}/tools/kernels"' in page("pre").text
    assert {path.startswith("/tools/kernels/") for path, _ in proxy.seen} == {True}


@pytest.mark.parametrize(
    "fields",
    [
        {"args": ["x: in bf16[m, 2 * m]", "y: out f32[k]", "in: bool", "lambda: f64", "w: in i64[*]", "b: in f32[m]?"]},
        {"args": ["x: in f32[h, g]"], "where": ["h % g == 0", "h > g"], "bounds": {"g": {"min": 3}}},
        {"args": ["x: inout u8[n]", "n: u32"], "bounds": {"n": {"multiple_of": 48, "min": 100}}, "grid": ["n // 96"]},
        {"args": ["y: out f32[n - 7]", "n: i32"], "grid": ["min(n, units)"]},
        {
            "args": ["x: in f32[b, c, h, w]", "f: in f32[o, c, r]"],
            "where": ["c % 48 == 0", "r == 3", "h >= 7", "w == h"],
        },
        {"args": ["x: in f32[0, n, m]"], "where": ["n > 5000", "m == 3 * n"]},
        {"args": []},
    ],
)
def test_a_snippets_arguments_meet_the_contract(fields):
    kernel, calls = variant(**fields), []

    class Recorder:
        def kernel(self, *name, backend):
            return lambda **arguments: calls.append(arguments)

    text = snippets([FetchedArtifact(kernel.to_data())], "http://host", False)["Python: run here"]
    exec(text.replace('kerndex.open("http://host")', "recorder"), {"recorder": Recorder()})
    shapes = {name: value.shape for name, value in calls[0].items() if name in kernel.contract.buffers}
    values = {name: value for name, value in calls[0].items() if type(value) is int}
    kernel.contract.resolve(shapes, values)
    assert kernel.contract.scalars.keys() <= calls[0].keys() | values.keys()
    assert kernel.geometry({**values, "units": 4})
