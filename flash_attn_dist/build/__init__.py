"""The source build: decide (`order`, `plan`), then compile and package (`library`, `backend`).

Importing this package needs only the standard library, so that it can name what is missing.
"""
