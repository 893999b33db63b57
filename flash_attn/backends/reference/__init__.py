"""The `reference` family: PyTorch operations in fp32, tile by tile, so memory stays linear.

It reads lengths on the host, so on a GPU it synchronises and cannot be captured in a graph.
"""

from flash_attn.backends.reference.backward import backward
from flash_attn.backends.reference.forward import forward

__all__ = ["backward", "forward"]
