"""Builds the native extensions. They include no torch headers, so the build needs no torch.

They sit directly in the `megatron` namespace package, which spans every entry of `sys.path`. A checkout
that was installed with a plain `pip install .` therefore finds the installed extensions.
"""

from glob import glob

from pybind11.setup_helpers import Pybind11Extension
from setuptools import setup


def extension(name: str, folder: str) -> Pybind11Extension:
    return Pybind11Extension(
        f"megatron.{name}",
        sorted(glob(f"csrc/{folder}/*.cpp")),
        depends=sorted(glob(f"csrc/{folder}/*.h")),
        cxx_std=17,
        extra_compile_args=["-O3"],
    )


setup(ext_modules=[extension("_dataset_index", "datasets"), extension("_cpu_kernels", "cpu")])
