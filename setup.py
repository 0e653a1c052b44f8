"""Builds the native extensions. They include no torch headers, so the build needs no torch.

They sit directly in the `megatron` package, which spans every entry of `sys.path`. A checkout
that was installed with a plain `pip install .` therefore finds the installed extensions.

The CUDA extension takes minutes to compile. MEGATRON_BUILD_CUDA=1 builds it and 0 leaves it out. Without
that variable it is built where a GPU and nvcc are both present, and its failure is only a warning.
"""

import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from glob import glob
from pathlib import Path

from pybind11.setup_helpers import ParallelCompile, Pybind11Extension
from setuptools import setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError, LinkError

KERNELS = "megatron._cpu_kernels"
CUDA = "megatron._cuda_kernels"
NVCC_FLAGS = [
    *("-std=c++17", "-O3", "-DNDEBUG", "--expt-relaxed-constexpr", "-gencode=arch=compute_90a,code=sm_90a"),
    # Hidden, so that no CUTLASS symbol is shared with the other version of it inside torch.
    "-Xcompiler=-fPIC,-fvisibility=hidden,-fno-strict-aliasing",
]


def installed(path: str) -> str | None:
    """A file or folder that some wheel put on `sys.path`."""
    return next((str(found) for entry in sys.path if (found := Path(entry, path)).exists()), None)


def cuda_tools() -> dict[str, str | None]:
    """Where each is. csrc/cuda/requirements-NAME.txt lists the wheels that supply a missing one."""
    return {
        "nvcc": shutil.which("nvcc") or installed("nvidia/cu13/bin/nvcc"),
        "cutlass": installed("cutlass_library/source/include"),
    }


def missing_cuda_wheels() -> list[str]:
    lists = [Path(f"csrc/cuda/requirements-{name}.txt") for name, path in cuda_tools().items() if not path]
    return [wheel for file in lists for wheel in file.read_text().split()]


def has_gpu() -> bool:
    try:
        return b"GPU 0" in subprocess.run(["nvidia-smi", "-L"], capture_output=True, timeout=60).stdout
    except (OSError, subprocess.TimeoutExpired):
        return False


class Build(build_ext):
    def build_extension(self, ext: Pybind11Extension) -> None:
        if ext.name == CUDA:
            self.build_cuda(ext)
            return
        # With GCC's OpenMP the kernels share torch's threads. Without OpenMP they start their own.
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

    def build_cuda(self, ext: Pybind11Extension) -> None:
        nvcc, cutlass = cuda_tools().values()
        if not (nvcc and cutlass):
            wheels = " ".join(f"'{wheel}'" for wheel in missing_cuda_wheels())
            raise CompileError(f"{CUDA} needs: pip install --no-deps {wheels}")
        includes = [f"-I{folder}" for folder in (cutlass, *ext.include_dirs, *self.include_dirs)]
        command = [nvcc, *NVCC_FLAGS, *includes]
        headers = [*ext.depends, f"{cutlass}/cutlass/version.h"]
        shared = b"".join([repr(command).encode(), *(Path(header).read_bytes() for header in headers)])
        shared += run_nvcc([nvcc, "--version"])

        def compile_once(source: str) -> str:
            digest = hashlib.sha256(shared + Path(source).read_bytes()).hexdigest()[:16]
            target = Path(self.build_temp, f"{Path(source).stem}-{digest}.o")
            if self.force or not target.exists():
                run_nvcc([*command, "-c", source, "-o", f"{target}.part"])
                Path(f"{target}.part").replace(target)
            return str(target)

        module = Path(self.get_ext_fullpath(ext.name))
        for folder in (Path(self.build_temp), module.parent):
            folder.mkdir(parents=True, exist_ok=True)
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            objects = list(pool.map(compile_once, ext.sources))
        # The runtime is linked statically and the driver not at all, so the module imports on any machine.
        # nvcc looks for its libraries in lib64, but its wheels have them in lib.
        libraries = ["-cudart=static", f"-L{Path(nvcc).parent.parent / 'lib'}", "-Xlinker=--exclude-libs,ALL"]
        run_nvcc([nvcc, *NVCC_FLAGS, "-shared", *libraries, *objects, "-o", str(module)])


def run_nvcc(command: list[str]) -> bytes:
    result = subprocess.run(command, stdout=subprocess.PIPE, timeout=3600)
    if result.returncode:
        raise CompileError(f"this command failed: {' '.join(command)}")
    return result.stdout


def extension(name: str, folder: str, *flags: str) -> Pybind11Extension:
    return Pybind11Extension(
        name,
        sorted(glob(f"csrc/{folder}/*.cpp")),
        depends=sorted(glob(f"csrc/{folder}/*.h")),
        cxx_std=17,
        extra_compile_args=["-O3", *flags],
    )


def cuda_extensions() -> list[Pybind11Extension]:
    asked = os.environ.get("MEGATRON_BUILD_CUDA", "")
    if asked not in ("", "0", "1"):
        sys.exit(f"MEGATRON_BUILD_CUDA must be 0 or 1, not {asked!r}.")
    if asked == "0" or not (asked or (cuda_tools()["nvcc"] and has_gpu())):
        return []
    sources = [*sorted(glob("csrc/cuda/*.cu")), "csrc/cuda/module.cpp"]
    headers = sorted(glob("csrc/cuda/*.h") + glob("csrc/cuda/*.cuh"))
    return [Pybind11Extension(CUDA, sources, depends=headers, optional=not asked)]


cuda = cuda_extensions()
with ParallelCompile(max=4):
    setup(
        ext_modules=[
            extension("megatron._dataset_index", "datasets"),
            # -fno-wrapv undoes a flag of Python's own that slows index arithmetic.
            extension(KERNELS, "cpu", "-ffp-contract=fast", "-fno-math-errno", "-fno-wrapv"),
            *cuda,
        ],
        # pip adds these to its isolated build environment. Running this file directly downloads nothing.
        setup_requires=missing_cuda_wheels() if cuda and "setuptools.build_meta" in sys.modules else [],
        cmdclass={"build_ext": Build},
    )
