"""`python -m flash_attn.benchmark`: this package beside PyTorch's attention, on your GPU."""
