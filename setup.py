"""Install the top-level layers under ``puremoe``; their own names are taken on PyPI."""

from pathlib import Path

from setuptools import setup

LAYERS = ("kernels", "pure", "transforms")
FOLDERS = {"puremoe": "puremoe"} | {f"puremoe.{layer}": layer for layer in LAYERS}

packages = {
    ".".join((package, *module.relative_to(folder).parent.parts))
    for package, folder in FOLDERS.items()
    for module in Path(folder).rglob("*.py")
}

setup(
    packages=sorted(packages),
    package_dir=FOLDERS,
    package_data={"": ["*.cu", "*.cuh", "*.cpp", "*.h", "py.typed"]},
)
