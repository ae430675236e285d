import pytest

import gpuprof_ext as gp
from tests.support.viewer.browser import CHROMIUM, Jupyter, chromium, new_page

SET_UP = """
import gc, time, weakref
import gpuprof_ext as gp
from gpuprof_ext import Trace
from gpuprof_ext.model.events import Events
from tests.support.viewer.traces import *
"""


# Playwright keeps an event loop running, which must be gone before other modules' tests start theirs.
@pytest.fixture(scope="module")
def browser():
    if not CHROMIUM:
        pytest.skip("needs Chromium: put it on the PATH, or name it in $CHROMIUM")
    # A roomy heap spares an eighth of the browser's work, which would go to collecting garbage.
    with chromium("--js-flags=--min-semi-space-size=64 --initial-old-space-size=512") as browser:
        yield browser


@pytest.fixture(scope="session")
def jupyter(tmp_path_factory):
    with Jupyter(tmp_path_factory.mktemp("jupyter")) as jupyter:
        yield jupyter


def pytest_generate_tests(metafunc):
    if "open_notebook" in metafunc.fixturenames:
        both = metafunc.definition.get_closest_marker("in_both_apps")
        metafunc.parametrize(
            "open_notebook", ["lab", "notebook"] if both else ["lab"], indirect=True, scope="module"
        )


@pytest.fixture(scope="module")
def open_notebook(request, browser, jupyter):
    notebook = jupyter.open(browser, request.param, height=1300)
    notebook.evaluate("None", after=SET_UP)
    yield notebook
    notebook.close()


@pytest.fixture
def notebook(open_notebook):
    """An empty notebook, in JupyterLab and, for what depends on the app, then in Notebook 7."""
    page = open_notebook.page
    page.errors.clear()
    page.outside.clear()
    yield open_notebook
    open_notebook.clear()
    # Jupyter has faults of its own; those of the viewer come from its blob.
    assert [error for error in page.errors if "blob:" in error or "/static/" not in error] == []
    assert page.outside == []


@pytest.fixture
def open_page(browser, tmp_path):
    pages = []

    def open_page(events=None, **options):
        if events is not None:
            gp.Trace(events).save(tmp_path / "page.html")
        pages.append(page := new_page(browser, **options))
        page.goto((tmp_path / "page.html").as_uri())
        return page.locator("body")

    yield open_page
    for page in pages:
        assert (page.errors, page.outside) == ([], [])
        page.context.close()
