"""Keeps the caller's modes away from the reference's arithmetic."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """No autocast, and no autograd graph, which would hold every tile."""
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        yield
