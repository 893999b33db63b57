"""Run by a cell's own Python, never imported: `cell_child.py TORCH CUDA DEVICE`."""

import ctypes
import sys


def main(torch_release: str, cuda: str, device: str) -> None:
    import torch

    import flash_attn
    from flash_attn_dist.fingerprint import PACKAGE
    from flash_attn_dist.record import library_name

    assert torch.__version__.startswith(f"{torch_release}."), f"got torch {torch.__version__}"
    if cuda.startswith("rocm"):
        assert torch.version.hip, "got a torch without ROCm"
    else:
        assert torch.version.cuda == cuda, f"got a torch for CUDA {torch.version.cuda}"
        assert ctypes.CDLL(str(PACKAGE / library_name())).fa_abi_version() > 0

    q, k, v = torch.randn(3, 2, 200, 4, 128, dtype=torch.bfloat16, device=device)
    with flash_attn.record_kernels() as kernels:
        out = flash_attn.flash_attn_func(q, k, v, causal=True)
    q, k, v = (tensor.float().transpose(1, 2) for tensor in (q, k, v))
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
    torch.testing.assert_close(out.float(), expected.transpose(1, 2), atol=2e-2, rtol=2e-2)
    print(f"torch {torch.__version__} ran {kernels[0].family} on {device}")


if __name__ == "__main__":
    main(*sys.argv[1:])
