"""Where a release lies, as people type it: a URL, perhaps with a password, or a folder."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit
from urllib.request import url2pathname

from flash_attn_dist import values
from flash_attn_dist.errors import Problem
from flash_attn_dist.formats import manifest

# People paste the address of the manifest, of the page, or of an index.
_INSIDE = re.compile(r"(/(cu[0-9]{2}|rocm)(/flash-attn)?)?(/(manifest\.json|index\.html)?)*$")
# A password may hold an unescaped "/", "#" or "@", but in "host:80/a@b" there is none.
_LOGIN = re.compile(r"(?<=://)(?![^/@:]*:[0-9]+/)([^/:\s]*)(?::(.*))?@")


@dataclass(frozen=True)
class Url:
    """A release's URL. It prints without its secrets."""

    base: str
    login: tuple[str, str] | None = field(default=None, repr=False)
    query: str = field(default="", repr=False)  # a signed URL's token

    def __str__(self) -> str:
        return self.base

    def of(self, name: str) -> str:
        return f"{self.base}/{quote(name)}" + (self.query and f"?{self.query}")


def parse_address(text: str) -> Url | Path:
    scheme = text.partition("://")[0].lower() if "://" in text else ""
    if scheme in ("http", "https"):
        return _parse_url(text)
    if scheme == "file":
        parts = urlsplit(text)
        host = "" if parts.netloc in ("", "localhost") else f"//{parts.netloc}"
        text = url2pathname(host + parts.path)
    elif scheme or re.match(r"[^/\\]+:[^/\\].*@", text):
        raise _malformed("it does not begin with https://, http:// or file://")
    path = values.path(text)
    is_release = os.access(path / manifest.NAME, os.F_OK)
    return path if is_release else Path(_INSIDE.sub("", path.as_posix()))


def _parse_url(text: str) -> Url:
    found = _LOGIN.search(text)
    login = (unquote(found[1]), unquote(found[2] or "")) if found else None
    try:
        parts = urlsplit(_LOGIN.sub("", text, count=1))
        if not parts.hostname or parts.port == 0:
            raise ValueError
    except ValueError:
        raise _malformed("its host or port is not valid") from None
    return Url(f"{parts.scheme}://{parts.netloc}{_INSIDE.sub('', parts.path)}", login, parts.query)


def _malformed(why: str) -> Problem:
    """The text is not repeated, since it may hold a password."""
    return Problem(
        f"the release's address cannot be used: {why}",
        fix="give a folder, or a URL such as https://user:password@example.org/flash-attn/0.1.0",
    )
