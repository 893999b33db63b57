"""PyTorch's global switches, for the length of a block."""

from contextlib import contextmanager

import torch


@contextmanager
def deterministic_algorithms(enabled=True):
    torch.use_deterministic_algorithms(enabled)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)
