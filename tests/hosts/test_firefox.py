"""The saved page and the live viewer, in a real Firefox."""

import shutil

import nbformat
import pytest

import gpuprof_ext as gp
from tests.support.viewer.browser import PATIENCE_S, Jupyter, free_port, until
from tests.support.viewer.traces import training

pytestmark = pytest.mark.browser
FIREFOX = shutil.which("firefox-esr") or shutil.which("firefox")
SHOW = "import gpuprof_ext as gp, tests.support.viewer.traces as v; viewer = gp.Trace(v.training()).show()"
PANEL = "window.jupyterapp?.shell.currentWidget"


@pytest.fixture(scope="module")
def firefox(tmp_path_factory):
    if not FIREFOX:
        pytest.skip("needs Firefox on the PATH")
    from marionette_driver.marionette import Marionette

    folder = tmp_path_factory.mktemp("firefox")
    preferences = {
        "browser.download.folderList": 2,
        "browser.download.dir": str(folder),
        "browser.download.alwaysOpenPanel": False,
        "network.dns.disabled": True,  # so that it reaches nothing but this machine
    }
    options = {"workspace": str(folder), "gecko_log": str(folder / "log"), "prefs": preferences}
    driver = Marionette(port=free_port(), bin=FIREFOX, headless=True, **options)
    try:
        driver.start_session()
        driver.timeout.implicit, driver.downloads = PATIENCE_S, folder
        driver.set_window_rect(width=1300, height=1200)
        yield driver
    finally:
        driver.quit(in_app=False)
        driver.cleanup()


def value_of(firefox, expression):
    return firefox.execute_script(f"return {expression}", sandbox=None)


def use_the_viewer(firefox):
    def find(selector):
        return firefox.find_element("css selector", f".gp-viewer {selector}")

    def span():
        start, end = value_of(firefox, "document.querySelector('.gp-frame').layout.xaxis.range")
        return end - start

    find(".gp-when-idle")
    find(".xtick")
    assert "12 kernels" in find(".gp-verdict").text
    pixels = "(c => c.getContext('2d').getImageData(0, 0, c.width, c.height).data)"
    until(lambda: value_of(firefox, f"{pixels}(document.querySelector('.gp-events')).some(Boolean)"))
    whole = span()
    find("input[type=search]").send_keys("gemm\ue007")
    until(lambda: "gemm" in find(".gp-details").text)
    firefox.find_element("xpath", "//button[text()='+']").click()
    until(lambda: span() < 0.6 * whole)
    firefox.actions.sequence("key", "keys").send_keys("r").perform()
    until(lambda: span() == whole)

    firefox.find_element("xpath", "//button[text()='.json.gz']").click()
    path = until(lambda: next((each for each in firefox.downloads.glob("*.gz") if each.stat().st_size), None))
    assert gp.load(path).summary().kernels == 12
    path.unlink()


def test_the_saved_page(firefox, tmp_path):
    gp.Trace(training()).save(tmp_path / "page.html")
    firefox.navigate((tmp_path / "page.html").as_uri())
    use_the_viewer(firefox)


def test_the_live_viewer(firefox, tmp_path):
    with Jupyter(tmp_path) as jupyter:
        notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(SHOW)])
        notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3", "language": "python"}
        nbformat.write(notebook, jupyter.notebooks / "a.ipynb")
        firefox.navigate(f"{jupyter.url}notebooks/a.ipynb?token={jupyter.token}")
        until(lambda: value_of(firefox, f"{PANEL}?.sessionContext?.session?.kernel?.status === 'idle'"))
        value_of(firefox, "void jupyterapp.commands.execute('notebook:run-all-cells')")
        use_the_viewer(firefox)
        assert not firefox.find_element("css selector", ".gpuprof-report").is_displayed()
        firefox.navigate("about:blank")
