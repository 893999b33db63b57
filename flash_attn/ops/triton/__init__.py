"""Named for compatibility: what is here is plain PyTorch, and needs no Triton."""
