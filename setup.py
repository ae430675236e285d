"""Builds the native collector: a plain C library, so that one wheel serves every Python."""

import sys
from glob import glob

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

NATIVE = "gpuprof_ext/capture/native"


class BuildLibrary(build_ext):
    def get_ext_filename(self, fullname):
        return fullname.replace(".", "/") + ".so"


class WheelForEveryPython(bdist_wheel):
    def get_tag(self):
        return "py3", "none", super().get_tag()[2]


collector = Extension(
    "gpuprof_ext.capture.cupti.libgpuprof",
    sources=sorted(glob(f"{NATIVE}/**/*.c", recursive=True)),
    depends=sorted(glob(f"{NATIVE}/**/*.h", recursive=True)),
    extra_compile_args=["-std=gnu11", "-O2", "-g0", "-fvisibility=hidden", "-pthread"],
    # NVTX and CUPTI keep pointers into it, so it must never be unloaded.
    extra_link_args=["-pthread", "-Wl,-z,nodelete"],
    libraries=["dl"],
    # Without a compiler, the portable collector takes over.
    optional=True,
)

setup(
    ext_modules=[collector] if sys.platform == "linux" else [],
    cmdclass={"build_ext": BuildLibrary, "bdist_wheel": WheelForEveryPython},
)
