"""The passes of each fused operator: a Triton kernel where one can run, else plain PyTorch."""
