"""Builds the CPU kernels. They work on raw pointers, so the build needs no torch."""

import platform
from glob import glob

from pybind11.setup_helpers import ParallelCompile, Pybind11Extension
from setuptools import setup

sources = sorted(glob("csrc/*.cpp"))
if platform.machine() == "x86_64":
    sources += sorted(glob("csrc/x86/*.cpp"))

ParallelCompile().install()
setup(
    ext_modules=[
        Pybind11Extension(
            "deep_ep_py._native",
            sources,
            depends=glob("csrc/**/*.h", recursive=True),
            cxx_std=17,
            # A fused multiply-add rounds differently, and results must not depend on the instruction set.
            extra_compile_args=["-O3", "-ffp-contract=off", "-fopenmp", "-Wall", "-Wextra", "-Wno-psabi"],
            extra_link_args=["-fopenmp"],
        )
    ]
)
