"""The releases of torch, cuDNN and its frontend that the `cudnn` backend can use."""

from __future__ import annotations

from dataclasses import dataclass
from importlib import metadata

from flash_attn_dist.support.values import numbers

DEFAULT_SMS = (100, 103)  # where cuDNN has instructions that our kernels lack
FRONTEND = "nvidia-cudnn-frontend"

_OLDEST_TORCH = (2, 9)  # earlier ones give their operator's LSE another shape
_OLDEST_CUDNN = 91002  # 9.10.0 and 9.10.1 give wrong results
_OLDEST_FRONTEND = (1, 18)
# Earlier ones get some windows wrong, and their backward pass reads past a partial tile of keys.
MENDED_CUDNN = 91501


def _dotted(cudnn: int) -> str:
    return f"{cudnn // 10000}.{cudnn // 100 % 100}.{cudnn % 100}"


def installed_frontend() -> str | None:
    try:
        return metadata.version(FRONTEND)
    except metadata.PackageNotFoundError:
        return None


@dataclass(frozen=True)
class Versions:
    torch: str
    cudnn: int | None  # as torch gives it: 91002 is 9.10.2
    frontend: str | None

    @property
    def against_dense(self) -> str | None:
        """What keeps every call from cuDNN."""
        if numbers(self.torch) < _OLDEST_TORCH:
            return "cuDNN needs torch 2.9 or later"
        if not self.cudnn:
            return "torch finds no cuDNN that it can use"
        if self.cudnn < _OLDEST_CUDNN:
            return f"torch's cuDNN is older than {_dotted(_OLDEST_CUDNN)}"
        return None

    @property
    def against_packed(self) -> str | None:
        """What else keeps packed and windowed calls from it."""
        if (self.cudnn or 0) < MENDED_CUDNN:
            return f"they need a torch with cuDNN {_dotted(MENDED_CUDNN)} or later"
        if numbers(self.frontend or "") < _OLDEST_FRONTEND:
            return f"run `pip install --upgrade {FRONTEND}`"
        return None

    def summary(self) -> list[str]:
        """What a GPU with the `cudnn` backend gets."""
        if reason := self.against_dense:
            return [f"not used, so long calls are slower than they could be: {reason}"]
        dense = f"{_dotted(self.cudnn or 0)} serves long dense calls"
        if reason := self.against_packed:
            return [dense, f"for packed and windowed ones too, {reason}"]
        return [f"{dense}, and with frontend {self.frontend} packed and windowed ones"]
