"""Install the top-level layers under ``puremoe``, and build the CPU library if a compiler is here.

The layers' own names are taken on PyPI.
"""

import copy
import sysconfig
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

LAYERS = ("kernels", "pure", "transforms")
FOLDERS = {"puremoe": "puremoe"} | {f"puremoe.{layer}": layer for layer in LAYERS}

# One library for each instruction set; kernels/cpu/library.py picks among them at run time.
BUILDS: dict[str, list[str]] = {"portable": []}
if sysconfig.get_platform().endswith("x86_64"):
    BUILDS["avx2"] = ["-mavx2", "-mfma", "-mf16c"]
    BUILDS["avx512"] = ["-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]

# If the compiler fuses no multiply-add of its own accord, the builds can give the same bits.
FLAGS = ["-std=c++17", "-O3", "-g0", "-pthread", "-ffp-contract=off", "-fno-math-errno"]
QUIET = ["-Wno-psabi", "-Wno-uninitialized"]  # GCC's own intrinsics set off the second.
NATIVE = Path("kernels/cpu/csrc")


class BuildLibraries(build_ext):
    def build_extensions(self) -> None:
        self.parallel = True
        super().build_extensions()

    def build_extension(self, extension: Extension) -> None:
        own = copy.copy(self)  # The builds share their sources, and so their object files' names.
        own.build_temp = str(Path(self.build_temp, extension.name))
        build_ext.build_extension(own, extension)


packages = {
    ".".join((package, *module.relative_to(folder).parent.parts))
    for package, folder in FOLDERS.items()
    for module in Path(folder).rglob("*.py")
}

libraries = [
    Extension(
        f"puremoe.kernels.cpu._{build}",
        sources=sorted(map(str, NATIVE.glob("*.cpp"))),
        depends=[*map(str, NATIVE.glob("*.h")), "kernels/gpu/csrc/adam.cuh"],
        extra_compile_args=[*FLAGS, *QUIET, *flags],
        extra_link_args=["-pthread"],
        optional=True,
    )
    for build, flags in BUILDS.items()
]

setup(
    packages=sorted(packages),
    package_dir=FOLDERS,
    package_data={"": ["csrc/*", "py.typed"]},
    ext_modules=libraries,
    cmdclass={"build_ext": BuildLibraries},
)
