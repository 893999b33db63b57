"""The fused operators at the import paths that libraries use. They also run without Triton."""
