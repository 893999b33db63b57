"""The Triton kernels and their launchers. Only `dispatch.runs_kernels` permits importing them.

All are bound by memory bandwidth, compute in fp32, and keep to the language of Triton 3.0.
"""
