"""The source build: decide (`spec`, `plan`), then compile and package (`compile`, `backend`).

Importing this package needs only the standard library, so that it can name what is missing.
"""
