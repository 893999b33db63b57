"""The `triton` family: kernels that Triton compiles at first use, for AMD and NVIDIA GPUs."""

import triton
from packaging.version import Version

if Version(triton.__version__).release < (3, 3):  # the first whose kernels take tuples
    raise ImportError(f"it needs Triton 3.3 (torch 2.7) or later, but this is {triton.__version__}")

from flash_attn.backends.triton.backend import backward, forward

__all__ = ["backward", "forward"]
