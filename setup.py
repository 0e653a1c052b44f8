"""Builds the native extensions. They include no torch headers, so the build needs no torch.

They sit directly in the `megatron` namespace package, which spans every entry of `sys.path`. A checkout
that was installed with a plain `pip install .` therefore finds the installed extensions.
"""

import sys
import tempfile
from glob import glob
from pathlib import Path

from pybind11.setup_helpers import ParallelCompile, Pybind11Extension
from setuptools import setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError, LinkError

KERNELS = "megatron._cpu_kernels"


class Build(build_ext):
    """With GCC's OpenMP the kernels share torch's threads. Without OpenMP they start their own."""

    def build_extension(self, ext: Pybind11Extension) -> None:
        # On macOS a second OpenMP runtime beside torch's aborts the process.
        if ext.name == KERNELS and sys.platform != "darwin" and self.has_openmp():
            ext.extra_compile_args.append("-fopenmp")
            ext.extra_link_args.append("-fopenmp")
        super().build_extension(ext)

    def has_openmp(self) -> bool:
        with tempfile.TemporaryDirectory() as folder:
            source = Path(folder, "probe.cpp")
            source.write_text("#include <omp.h>\nint main() { return omp_get_thread_num(); }\n")
            try:
                objects = self.compiler.compile([str(source)], folder, extra_postargs=["-fopenmp"])
                self.compiler.link_executable(objects, "probe", folder, extra_postargs=["-fopenmp"])
            except (CompileError, LinkError):
                return False
        return True


def extension(name: str, folder: str, *flags: str) -> Pybind11Extension:
    return Pybind11Extension(
        name,
        sorted(glob(f"csrc/{folder}/*.cpp")),
        depends=sorted(glob(f"csrc/{folder}/*.h")),
        cxx_std=17,
        extra_compile_args=["-O3", *flags],
    )


with ParallelCompile(max=4):
    setup(
        ext_modules=[
            extension("megatron._dataset_index", "datasets"),
            # -fno-wrapv undoes a flag of Python's own that slows index arithmetic.
            extension(KERNELS, "cpu", "-ffp-contract=fast", "-fno-wrapv"),
        ],
        cmdclass={"build_ext": Build},
    )
