"""A release's web pages: a simple index (PEP 503) for each CUDA major, and the install page."""

from __future__ import annotations

import html
import json
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import quote

from packaging.utils import canonicalize_name

from flash_attn_dist.formats.manifest import File, Manifest, Wheel
from flash_attn_dist.formats.systems import system_of

_PAGE = Path(__file__).with_name("page.html")
_LISTING = """<!DOCTYPE html>
<html>
<head><meta name="pypi:repository-version" content="1.0"><title>{title}</title></head>
<body>
{links}</body>
</html>
"""


def pages(manifest: Manifest) -> dict[str, str]:
    """Each page by its path in the release."""
    result: dict[str, str] = {}
    for index in sorted({wheel.index for wheel in manifest.wheels}):
        # The sdist is listed too, for the platforms that no wheel covers.
        files = [*(w.content for w in manifest.wheels if w.index == index), *manifest.others]
        result |= {f"{index}/{path}": page for path, page in _simple_index(files).items()}
    return result | {"index.html": _install_page(manifest)}


def _simple_index(files: Iterable[File]) -> dict[str, str]:
    projects: dict[str, dict[str, str]] = defaultdict(dict)
    for file in files:
        project = canonicalize_name(file.file.partition("-")[0])
        projects[project][file.file] = f"../../{quote(file.file)}#sha256={file.sha256}"
    root = _listing("Simple index", {project: f"{project}/" for project in projects})
    listings = {f"{name}/index.html": _listing(name, links) for name, links in projects.items()}
    return listings | {"index.html": root}


def _listing(title: str, links: dict[str, str]) -> str:
    anchors = (
        f'<a href="{html.escape(to)}">{html.escape(text)}</a><br>\n' for text, to in links.items()
    )
    return _LISTING.format(title=html.escape(title), links="".join(anchors))


def _install_page(manifest: Manifest) -> str:
    adapter = next(file.file for file in manifest.others if file.file.endswith(".whl"))
    data = {
        "version": manifest.version,
        "adapterVersion": adapter.split("-")[1],
        "wheels": [_page_entry(wheel) for wheel in manifest.wheels],
        "others": [file.file for file in manifest.others],
    }
    # Without a "<", no value can end the script element.
    embedded = json.dumps(data).replace("<", "\\u003c")
    return _PAGE.read_text(encoding="utf-8").replace("RELEASE_JSON", embedded)


def _page_entry(wheel: Wheel) -> dict[str, object]:
    system = system_of(wheel.content.file)
    return {
        "file": wheel.content.file,
        "size": wheel.content.size,
        "index": wheel.index,
        "system": system and system.title,
        "minDriver": wheel.min_driver,
        "code": wheel.record and str(wheel.record.code),
        "disabled": wheel.record.disabled if wheel.record else [],
    }
