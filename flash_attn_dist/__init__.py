"""Builds, releases, fetches and diagnoses flash-attn. Never imports torch or flash_attn."""

import sys

INTERFACE_VERSION = "2.8.3"
RELEASE = "0.3.0"
VERSION = f"{INTERFACE_VERSION}+{RELEASE}"
OLDEST_TORCH = (2, 4)

# pip runs the build backend before it reads requires-python.
if sys.version_info < (3, 10):  # noqa: UP036
    raise SystemExit(
        f"error: flash-attn needs Python 3.10 or later, and this is {sys.version.split()[0]}\n"
        "fix: install it into an environment with a newer Python"
    )
