"""Where nothing can be traced, files still open. Windows is imitated by taking away what it lacks."""

from pathlib import Path

from tests.support.traces import run_script

RECORDING = Path(__file__).parents[1] / "notebooks" / "recordings" / "h100_tour.json.gz"


def test_without_unix(tmp_path):
    shown = run_script(
        tmp_path,
        f"""
        import importlib, os, pkgutil, signal, socket, sys
        import anywidget, concurrent.futures.process, ctypes, fsspec, numpy, psutil, pynvml, sysconfig
        from IPython import InteractiveShell
        shell = InteractiveShell.instance()
        sysconfig.get_config_vars()
        sys.platform = "win32"
        sys.modules.update(dict.fromkeys(["fcntl", "pwd", "grp", "resource", "termios"]))
        for name in "fork register_at_fork getuid geteuid killpg pread uname".split():
            delattr(os, name)
        del socket.AF_UNIX, signal.SIGKILL, signal.SIGHUP, signal.SIGQUIT

        import gpuprof_ext
        from gpuprof_ext.cli import main
        for module in pkgutil.walk_packages(gpuprof_ext.__path__, "gpuprof_ext."):
            if not module.name.endswith(("__main__", "libgpuprof", "remote.child")):
                importlib.import_module(module.name)
        for cell in ("%load_ext gpuprof_ext", "%gputrace 1 + 1", "%gputrace --open '{RECORDING}'"):
            shell.run_cell(cell).raise_error()
        assert not main(["view", "{RECORDING}", "--output", "page.html"])
        assert not main(["convert", "{RECORDING}", "again.json.gz"])
        """,
    )
    assert "Not traced: tracing needs Linux" in shown
    assert "GPU busy" in shown
