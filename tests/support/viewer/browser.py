"""Chromium that reaches nothing but this machine, and a Jupyter server for it to open.

with chromium() as browser, Jupyter(folder) as jupyter:
    notebook = jupyter.open(browser)
    viewer = notebook.show("trace.show()")
    viewer.root.screenshot(path="report.png")
"""

import ast
import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import nbformat
import psutil
from jupyter_client import BlockingKernelClient
from playwright.sync_api import TimeoutError as BrowserTimeout
from playwright.sync_api import expect, sync_playwright

from tests.support.viewer.live import Timeline

ROOT = Path(__file__).parents[3]
# The headless shell is the same engine, without the cost of a browser's own windows.
_NAMES = ("chromium-headless-shell", "chromium", "chromium-browser")
CHROMIUM = os.environ.get("CHROMIUM") or next(filter(None, map(shutil.which, _NAMES)), None)
PATIENCE_S = 90
_UNUSED_EXTENSIONS = ("jupyter_lsp", "ipyparallel", "jupyter_server_terminals")

expect.set_options(timeout=PATIENCE_S * 1000 / 3)


@contextmanager
def chromium(*more_flags):
    flags = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--disable-gpu", *more_flags]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=flags)
        try:
            yield browser
        finally:
            browser.close()


def new_page(browser, width=1200, height=1000, **context):
    """`page.outside` lists the addresses beyond this machine that it asked for, all in vain.

    `page.errors` lists its uncaught exceptions and the dialogs that it opened.
    """
    page = browser.new_context(viewport={"width": width, "height": height}, **context).new_page()
    page.set_default_timeout(PATIENCE_S * 1000)
    page.outside, page.errors = [], []
    local = ("http://127.0.0.1", "blob:", "data:", "file:")
    page.on("request", lambda request: request.url.startswith(local) or page.outside.append(request.url))
    page.on("pageerror", lambda error: page.errors.append(error.stack or error.message))

    def accept(dialog):
        if dialog.type == "alert":
            page.errors.append(dialog.message)
        dialog.accept()

    page.on("dialog", accept)
    return page


def until(condition, page=None):
    """The condition's first true value."""
    deadline = time.monotonic() + PATIENCE_S
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        page.wait_for_timeout(50) if page else time.sleep(0.05)
    return value


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as unused:
        return unused.getsockname()[1]


def is_listening(port):
    with socket.socket() as probe:
        return not probe.connect_ex(("127.0.0.1", port))


@contextmanager
def serving(module, log, environment):
    """Runs a Python module with its arguments, and ends it and its kernels."""
    with open(log, "w") as file:
        command = [sys.executable, "-m", *module]
        server = subprocess.Popen(
            command, env=environment, stdout=file, stderr=file, stdin=subprocess.DEVNULL
        )
    try:
        yield server
    finally:
        kernels = psutil.Process(server.pid).children(recursive=True)
        server.terminate()
        with suppress(subprocess.TimeoutExpired):  # Jupyter's shutdown hangs now and then
            server.wait(15)
        for process in (server, *kernels):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        server.wait()


class Jupyter:
    """One server for JupyterLab and Notebook 7, with all its files under `folder`."""

    def __init__(self, folder, behind_gateway=False):
        self.folder, self.token = Path(folder), secrets.token_hex(16)
        self._behind_gateway, self._servers = behind_gateway, ExitStack()
        self.notebooks, self.runtime = self.folder / "notebooks", self.folder / "runtime"

    def __enter__(self):
        self.notebooks.mkdir(parents=True)
        (self.folder / "data").mkdir()
        quiet = self.folder / "settings/@jupyterlab/apputils-extension/notification.jupyterlab-settings"
        quiet.parent.mkdir(parents=True)
        quiet.write_text('{"fetchNews": "false", "checkForUpdates": false}')
        labconfig = self.folder / "config/labconfig"
        labconfig.mkdir(parents=True)
        (labconfig / "page_config.json").write_text(
            '{"disabledExtensions": {"ipyparallel-labextension": true}}'
        )
        folders = {
            "JUPYTER_RUNTIME_DIR": "runtime",
            "JUPYTER_CONFIG_DIR": "config",
            "JUPYTER_DATA_DIR": "data",
            "JUPYTERLAB_SETTINGS_DIR": "settings",
            "JUPYTERLAB_WORKSPACES_DIR": "workspaces",
            "IPYTHONDIR": "ipython",
        }
        environment = os.environ | {name: str(self.folder / inner) for name, inner in folders.items()}
        environment["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
        environment["PYTHONPATH"] = os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", str(ROOT))])
        options = [
            "--no-browser",
            "--allow-root",
            "--ip=127.0.0.1",
            "--port=0",
            f"--IdentityProvider.token={self.token}",
            f"--ServerApp.root_dir={self.notebooks}",
            *(f"--ServerApp.jpserver_extensions={name}=False" for name in _UNUSED_EXTENSIONS),
            "--LabApp.extension_manager=readonly",
            "--LabApp.expose_app_in_browser=True",
            "--JupyterNotebookApp.expose_app_in_browser=True",
        ]
        if self._behind_gateway:
            options += self._start_gateway(environment)
        self._server = self._start("server.log", ["jupyterlab", *options], environment)
        info = self.runtime / f"jpserver-{self._server.pid}.json"
        until(lambda: self._server.poll() is not None or (info.exists() and info.read_text().endswith("}")))
        assert self._server.poll() is None, (self.folder / "server.log").read_text()
        self.url = json.loads(info.read_text())["url"]
        return self

    def _start_gateway(self, environment):
        """Returns the options that send a server there for its kernels."""
        port = free_port()
        options = ["--ip=127.0.0.1", f"--port={port}", "--port_retries=0"]
        command = ["kernel_gateway", *options, f"--KernelGatewayApp.auth_token={self.token}"]
        self._start("gateway.log", command, environment)
        until(lambda: "is available at" in (self.folder / "gateway.log").read_text())
        return [f"--gateway-url=http://127.0.0.1:{port}", f"--GatewayClient.auth_token={self.token}"]

    def _start(self, log, module, environment):
        return self._servers.enter_context(serving(module, self.folder / log, environment))

    def __exit__(self, *error):
        self._servers.close()

    def api(self, path, method="GET"):
        headers = {"Authorization": f"token {self.token}"}
        request = urllib.request.Request(f"{self.url}api/{path}", headers=headers, method=method)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
            return json.loads(response.read() or "null")

    def open(self, browser, app="lab", content=None, **page_options):
        """A new notebook, or the given one, in "lab" or "notebook"."""
        name = f"{secrets.token_hex(4)}.ipynb"
        content = content or nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell()])
        content.metadata.kernelspec = {"name": "python3", "display_name": "Python 3", "language": "python"}
        nbformat.write(content, self.notebooks / name)
        page = new_page(browser, **page_options)
        place = f"lab/workspaces/{name[:8]}/tree" if app == "lab" else "notebooks"
        page.goto(f"{self.url}{place}/{name}?token={self.token}")
        # JupyterLab connects twice under one id, which can leave a gateway silent. A reload has a new id.
        if self._behind_gateway:
            try:
                page.wait_for_function(Notebook.IS_IDLE, timeout=30_000)
            except BrowserTimeout:
                page.reload()
        return Notebook(self, page, name, app)


class Notebook:
    _PANEL = "window.jupyterapp?.shell.currentWidget"
    IS_IDLE = f"{_PANEL}?.sessionContext?.session?.kernel?.status === 'idle'"

    def __init__(self, jupyter, page, name, app):
        self.jupyter, self.page, self.path, self.app = jupyter, page, jupyter.notebooks / name, app
        self._wait_until_ready()
        kernel = page.evaluate(f"{self._PANEL}.sessionContext.session.kernel.id")
        self._client = BlockingKernelClient(connection_file=str(jupyter.runtime / f"kernel-{kernel}.json"))
        self._client.load_connection_file()
        self._client.start_channels(iopub=False, stdin=False, hb=False, control=False)

    def _wait_until_ready(self):
        self.page.wait_for_function(self.IS_IDLE)
        self.page.evaluate("window.jupyterapp.restored.then(() => window.jupyterapp.shell.collapseLeft())")
        self.page.locator("#jupyterlab-splash").wait_for(state="detached")

    def run(self, source):
        """Start the source in a new last cell, as a user would. Returns that cell."""
        number = self.page.evaluate(
            f"""source => {{
                const notebook = {self._PANEL}.content, last = notebook.widgets.length;
                const cell = {{cell_type: "code", source, metadata: {{trusted: true}}}};
                notebook.model.sharedModel.insertCell(last, cell);
                notebook.activeCellIndex = last;
                void jupyterapp.commands.execute("notebook:run-cell");
                void notebook.scrollToItem(last, "start");
                return last;
            }}""",
            source,
        )
        return self.page.locator(f'.jp-Cell[data-windowed-list-index="{number}"]')

    def show(self, source):
        """Run source that shows one trace, and wait until its timeline is drawn in detail."""
        cell = self.run(source)
        cell.locator(
            ".gp-viewer, [data-mime-type$='stderr'], .jp-OutputArea-output .ansi-red-fg"
        ).first.wait_for()
        assert cell.locator(".gp-viewer").count(), cell.inner_text()
        return Timeline(cell)

    def evaluate(self, expression, after=""):
        """A value from the kernel, through JSON, without a cell."""
        asked = {"value": f"__import__('json').dumps({expression})"}
        reply = self._client.execute(
            after, silent=True, user_expressions=asked, reply=True, timeout=PATIENCE_S
        )
        assert reply["content"]["status"] == "ok", reply["content"]
        value = reply["content"]["user_expressions"]["value"]
        assert value["status"] == "ok", value
        return json.loads(ast.literal_eval(value["data"]["text/plain"]))

    def clear(self):
        """Delete all cells but the first."""
        cells = f"{self._PANEL}.content.model.sharedModel"
        self.page.evaluate(f"{cells}.deleteCellRange(1, {cells}.cells.length)")

    def save(self):
        self.page.evaluate(f"{self._PANEL}.context.save()")
        return nbformat.read(self.path, as_version=4)

    def trust(self):
        """Sign the notebook and read it from its file again, as Jupyter's "Trust Notebook" does."""
        self.jupyter.api(f"contents/{self.path.name}/trust", "POST")
        self.revert()

    def revert(self):
        self.page.evaluate(f"{self._PANEL}.context.revert()")

    def reload(self):
        self.page.reload()
        self._wait_until_ready()

    def set_theme(self, dark):
        change = "theme => void jupyterapp.commands.execute('apputils:change-theme', {theme})"
        self.page.evaluate(change, f"JupyterLab {'Dark' if dark else 'Light'}")
        expect(self.page.locator("body")).to_have_attribute("data-jp-theme-light", str(not dark).lower())
        self.page.locator("#jupyterlab-splash").wait_for(state="detached")

    def close(self):
        self._client.stop_channels()
        self.page.context.close()
        for session in self.jupyter.api("sessions"):
            if session["path"] == self.path.name:
                self.jupyter.api(f"sessions/{session['id']}", "DELETE")
