"""A real kernel whose outputs each get a sandboxed frame and a widget manager of their own, as on Colab.

scripts/check_installs runs this on Colab's versions too.
"""

import html
import os
from queue import Empty

import pytest
from jupyter_client.manager import start_new_kernel
from playwright.sync_api import expect

from tests import standin
from tests.support.viewer.browser import new_page, until
from tests.support.viewer.live import Timeline

pytestmark = pytest.mark.browser
VIEW = "application/vnd.jupyter.widget-view+json"

AS_ON_COLAB = """
import sys, types
output = types.SimpleNamespace(enable_custom_widget_manager=lambda: None, _installed_url="cdn")
output._widgets = output
sys.modules.update({"google.colab": types.ModuleType("google.colab"), "google.colab.output": output})
"""
SET_UP = "%load_ext gpuprof_ext\nfrom tests.standin import Gpu\ngpu = Gpu()"
NEW_FRAME = """srcdoc => new Promise(done => {
  const frame = document.createElement("iframe"), onload = () => done(frame);
  Object.assign(frame, {sandbox: "allow-scripts", srcdoc, width: 1100, height: 800, onload});
  document.body.append(frame);
})"""
# What anywidget's own front end does with a model.
MANAGER = """async ([id, state]) => {
  const listeners = {};
  const model = {
    get: (name) => state[name],
    set: (name, value) => (state[name] = value),
    save_changes: () => toKernel(id, {method: "update", state: {visible_range: state.visible_range}}),
    send: (content) => toKernel(id, {method: "custom", content}),
    on: (name, listener) => (listeners[name] = listener),
    off() {},
  };
  const url = URL.createObjectURL(new Blob([state._esm], {type: "text/javascript"}));
  const widget = (await import(url)).default();
  widget.initialize({model});
  window.fromKernel = (content) => listeners["msg:custom"](content, []);
  widget.render({model, el: document.body});
}"""


class Host:
    def __init__(self, page, client):
        self.page, self._client = page, client
        self.keeps_early_messages = True
        self._states, self._early, self._frames, self.asked, self.shown = {}, {}, {}, [], []
        page.expose_function("toKernel", self._send)

    def _send(self, comm, data):
        self.asked.append(data.get("content", {}).get("type"))
        self._client.shell_channel.send(self._client.session.msg("comm_msg", {"comm_id": comm, "data": data}))

    def run(self, source):
        request = self._client.execute(source)
        until(lambda: request in self.relay(), self.page)

    def relay(self):
        """Passes on what has come from the kernel, and returns the requests that are done."""
        done = []
        while True:
            try:
                message = self._client.get_iopub_msg(timeout=0.02)
            except Empty:
                return done
            kind, content = message["msg_type"], message["content"]
            assert kind != "error", "\n".join(content["traceback"])
            assert not message["buffers"]
            if content.get("execution_state") == "idle":
                done.append(message["parent_header"].get("msg_id"))
            elif kind == "comm_open":
                self._states[content["comm_id"]] = content["data"]["state"]
            elif kind == "comm_msg" and content["data"]["method"] == "custom":
                self._deliver(content["comm_id"], content["data"]["content"])
            elif kind in ("display_data", "execute_result"):
                self._display(content["data"], content["metadata"])

    def _deliver(self, comm, content):
        if comm in self._frames:
            self._frames[comm].evaluate("content => fromKernel(content)", content)
        elif self.keeps_early_messages:
            self._early.setdefault(comm, []).append(content)

    def _display(self, data, metadata):
        content = data.get("text/html") or ("<body>" if VIEW in data else html.escape(data["text/plain"]))
        frame = self.page.evaluate_handle(NEW_FRAME, content).content_frame()
        self.shown.append(frame)
        if VIEW in data:
            assert metadata[VIEW]["colab"]["custom_widget_manager"] == {"url": "cdn"}
            comm = data[VIEW]["model_id"]
            frame.evaluate(MANAGER, [comm, self._states[comm]])
            self._frames[comm] = frame
            for content in self._early.pop(comm, []):
                self._deliver(comm, content)


@pytest.fixture
def host(browser, tmp_path):
    environment = os.environ | standin.environment() | {"IPYTHONDIR": str(tmp_path)}
    manager, client = start_new_kernel(env=environment, cwd=str(tmp_path))
    page = new_page(browser)
    try:
        (tmp_path / "host.html").write_text("<body>")
        page.goto((tmp_path / "host.html").as_uri())
        host = Host(page, client)
        host.run(AS_ON_COLAB + SET_UP)
        yield host
        assert (page.errors, page.outside) == ([], [])
    finally:
        page.context.close()
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def test_each_viewer_stands_alone(host):
    for kernel, keeps in (("first", True), ("second", True), ("third", False)):
        host.keeps_early_messages, host.asked = keeps, []
        host.run(f"%%gputrace\ngpu.launch({kernel!r}, 2_000_000)\n_ = gpu.synchronize()")
        report, frame = host.shown[-2:]
        until(lambda frame=frame: (host.relay(), frame.locator(".gp-when-idle").count())[1], host.page)
        expect(report.locator(".gpuprof-report img")).to_be_attached()
        view = Timeline(frame.locator("body"))
        view.root.get_by_label("Find by name").fill(kernel)
        view.root.get_by_label("Find by name").press("Enter")
        expect(view.details).to_contain_text(f"gpu.launch({kernel!r}")
        # A running cell answers nothing, so a frame that got all messages must not have to ask.
        assert ("bundle" in host.asked) != keeps
