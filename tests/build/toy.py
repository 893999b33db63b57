"""This project's packaging around three tiny sources, so that a real build takes seconds."""

import shutil
from pathlib import Path

REPOSITORY = Path(__file__).parents[2]

_SOURCES = {
    "first.cuh": "#pragma once\ninline constexpr float kFirst = 1;\n",
    "kernel.cu": """#include "first.cuh"
namespace { __global__ void fill(float* x) { *x = kFirst + FA_HEAD_DIM; } }
const void* portable_kernel() { return reinterpret_cast<const void*>(fill); }
""",
    "hopper.cu": """static __global__ void fence() { asm volatile("wgmma.fence.sync.aligned;"); }
const void* hopper_kernel() { return reinterpret_cast<const void*>(fence); }
""",
    "api.cpp": """#include <cuda_runtime.h>
#include <string>
#include "flash_attn.h"
int fa_abi_version() { return FA_ABI_VERSION; }
const char* fa_last_error() {
  static std::string text = cudaGetErrorString(cudaSuccess);
  return text.c_str();
}
""",
}
_UNITS = """

def units(disabled, hopper):
    return [
        Unit("portable", "kernel.cu", Code.PORTABLE, ("FA_HEAD_DIM=64",), ("portable",)),
        *([Unit("hopper", "hopper.cu", Code.HOPPER, (), ("hopper",))] if hopper else []),
        Unit("api", "api.cpp", Code.HOST),
    ]
"""


def make_toy(root):
    skip = shutil.ignore_patterns("__pycache__", "*.so")
    for folder in ("flash_attn", "flash_attn_dist", "csrc/include"):
        shutil.copytree(REPOSITORY / folder, root / folder, ignore=skip)
    for file in ("pyproject.toml", "setup.py", "MANIFEST.in", "LICENSE"):
        shutil.copy(REPOSITORY / file, root)
    for file in ("README.md", "flash_attn_2_cuda.py"):
        (root / file).touch()
    for name, text in _SOURCES.items():
        (root / "csrc" / name).write_text(text)
    with (root / "flash_attn_dist/kernels.py").open("a") as kernels:
        kernels.write(_UNITS)
    return root
