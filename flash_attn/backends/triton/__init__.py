"""The `triton` family: kernels that Triton compiles at first use, for AMD and NVIDIA GPUs."""

from flash_attn.backends.triton.backend import backward, forward

__all__ = ["backward", "forward"]
