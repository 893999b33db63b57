"""A stand-in for the NVIDIA driver, on which the real library runs as any GPU."""
