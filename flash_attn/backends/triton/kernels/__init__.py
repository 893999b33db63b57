"""Code that runs on the GPU.

Arguments travel in named tuples. A field that is None compiles its feature out; every other field
is a run-time value, and an array that a call lacks is a null pointer.
"""
