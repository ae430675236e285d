"""Each cluster's tests run in a pytest of their own, inside a network namespace that has only loopback."""

import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.support.jobs import isolated, run


@pytest.mark.usefixtures("pretend_gpu", "sockets")
@pytest.mark.parametrize(
    ("name", "needs"), [("ray", "ray"), ("engines", "ipyparallel"), ("s3", "moto s3fs torch")]
)
def test_cluster(name, needs, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))  # so that none of the user's settings or credentials is used
    if missing := [module for module in needs.split() if not find_spec(module)]:
        pytest.skip(f"needs {missing[0]}")
    # Ray imports this through jsonschema. Some versions take 6 s to load, and Ray waits only 15 s for a node.
    (tmp_path / "site-packages" / "rfc3987_syntax.py").write_text("raise ImportError")
    file = Path(__file__).with_name(f"isolated_{name}.py")
    command = isolated(sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", file)
    done = run(*command, timeout=420)  # Ray's take a minute even on an idle machine
    assert " passed" in done.stdout
    assert " skipped" not in done.stdout
