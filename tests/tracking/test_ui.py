"""The prepared views, in a real browser. MLflow does not document their format."""

import json
import socket
import urllib.parse
from pathlib import Path

import pytest

from harness.system.errors import Failure
from harness.tracking import server as ui
from tests.kit import TINY, eventually, start

pytestmark = pytest.mark.slow


@pytest.mark.integration
def test_each_view_shows_what_its_title_promises(quick, browser):
    runs = quick("-m", *TINY, "task.shape.rows=4,8", "env.inductor.max_fusion_size=31,63").lines

    def texts(selector):
        script = "return [...document.querySelectorAll(arguments[0])].map(e => e.textContent)"
        return browser.execute_script(script, selector)

    def column(name):
        return texts(f'.ag-cell[col-id="{name}"]')

    def visit(title):
        browser.get("about:blank")
        browser.get(links[title])

    server = start("ui", "--port=0", "--json")
    try:
        links = json.loads(server.stdout.readline())["tags"]
        visit("Tier table")
        assert eventually(lambda: column("tags.`tier`") == ["T1"] * 4)
        headrooms = sorted((run["metrics"]["headroom"] for run in runs), reverse=True)
        assert list(map(float, column("metrics.`headroom`"))) == pytest.approx(headrooms)
        visit("Time against shape")
        assert eventually(lambda: len(texts(".scatterlayer .point")) >= 8)
        assert "shape.rows vs. time_us" in texts("body")[0]
        visit("Compilers side by side")
        assert eventually(lambda: column("tags.`compiler`") == [runs[0]["tags"]["compiler"]] * 4)
        assert column("params.`env.inductor.max_fusion_size`") == ["63", "63", "31", "31"]
        times = [run["metrics"]["time_us"] for run in runs]
        slowdowns = sorted((100 * (times[at + 1] / times[at] - 1) for at in (0, 2)), reverse=True)
        shown = list(map(float, column("metrics.`compiler.slowdown_pct`")[:2]))
        assert shown == pytest.approx(slowdowns, abs=0.06)

        browser.refresh()
        eventually(lambda: browser.find_elements("link text", "Tier table"))[0].click()
        browser.switch_to.window(eventually(lambda: browser.window_handles[1:])[0])
        assert eventually(lambda: column("metrics.`headroom`"), 20)

        browser.get(f"{links['Tier table'].partition('?')[0]}/{runs[0]['run_id']}")
        assert eventually(lambda: "harness replay" in texts("body")[0])
        experiment = links["Tier table"].partition("?")[0]
        browser.get(f"{experiment}/{runs[0]['tags']['sweep']}/artifacts/report.html")
        browser.switch_to.frame(eventually(lambda: browser.find_elements("tag name", "iframe"))[0])
        assert eventually(lambda: len(texts("details")) == 4)
    finally:
        server.terminate()
        server.communicate()
    address = urllib.parse.urlsplit(links["Tier table"])
    assert (server.returncode, address.hostname) == (0, "127.0.0.1")
    with socket.socket() as probe:
        assert probe.connect_ex((address.hostname, address.port))


def test_a_port_that_is_taken_is_refused(cli):
    cli("hardware=b200")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert cli("ui", "--port", taken.getsockname()[1]).refused("is taken")


@pytest.mark.integration
def test_a_program_that_takes_the_port_while_mlflow_starts_is_not_taken_for_it(cli, monkeypatch):
    cli("hardware=b200")
    with socket.create_server(("127.0.0.1", 0)) as other:
        monkeypatch.setattr(ui, "_free_port", lambda wanted: other.getsockname()[1])
        with (
            pytest.raises(Failure, match="did not start"),
            ui.serving(Path(".harness").resolve(), None),
        ):
            pass
