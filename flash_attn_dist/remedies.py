"""The commands that messages recommend. None may lead to the other flash-attn, on PyPI."""

from __future__ import annotations

from flash_attn_dist import VERSION

# pip and uv would otherwise reuse a wheel that they built under other settings.
REINSTALL = "pip install --force-reinstall --no-deps --no-cache-dir ."
FETCH = "python -m flash_attn_dist fetch"


def rebuild(*assignments: str) -> str:
    """How to compile again, with these NAME=value settings."""
    command = " ".join(["FLASH_ATTENTION_FORCE_BUILD=1", *assignments, REINSTALL])
    return f"in this release's source folder, run `{command}`"


def reinstall(release_url: str | None) -> str:
    """How to get a clean copy: from the release that this one came from, if it came from one."""
    if release_url is None:
        return f"in this release's source folder, run `{REINSTALL}`"
    pinned = f"flash-attn=={VERSION} --extra-index-url {release_url.rstrip('/')}/cu12"
    return f"run `pip install --force-reinstall --no-deps {pinned}`"
