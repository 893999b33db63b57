"""The pages that people read: a release's, and a site's with its recipes."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from html import escape
from pathlib import Path
from string import Template

from packaging.utils import parse_wheel_filename
from packaging.version import Version

from flash_attn_dist.formats.manifest import Manifest, Wheel
from flash_attn_dist.formats.systems import system_of
from flash_attn_dist.site import index
from flash_attn_dist.site.recipes import Recipe, recipes


def _template(name: str) -> str:
    style, page = (Path(__file__).with_name(n).read_text("utf-8") for n in ("style.css", name))
    return page.replace("STYLE", style)


def release_pages(manifest: Manifest, links: Mapping[str, index.Link]) -> dict[str, bytes]:
    """Every page in a release's folder, by its path there."""
    pages: dict[str, bytes] = {}
    for name, files in index.release_indexes(manifest).items():
        listing = index.Listing(tuple(links[file] for file in files), manifest.files_url or "")
        pages |= index.index_pages(name, [listing])
    data = {
        "version": manifest.version,
        "filesUrl": manifest.files_url,
        "wheels": [_page_entry(wheel) for wheel in manifest.wheels],
        "others": [file.file for file in manifest.others],
    }
    # Without a "<", no value can end the script element.
    embedded = json.dumps(data).replace("<", "\\u003c")
    return pages | {"index.html": _template("release.html").replace("DATA", embedded).encode()}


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
        "state": _state(wheel),
    }


def _state(wheel: Wheel) -> str:
    return " ".join([*(["Experimental."] if wheel.experimental else []), *wheel.tested])


def site_page(releases: Sequence[tuple[Manifest, str | None]]) -> bytes:
    """`releases` come newest first, each with the reason why it was yanked, if it was."""
    current = [manifest for manifest, yanked in releases if not yanked]
    listed = [manifest for manifest in current if index.site_index_files(manifest)]
    if newest := next(iter(listed or current), None):
        folders = {*index.release_indexes(newest), *(["simple"] if listed else [])}
        usable = [recipe for recipe in recipes(newest.release) if recipe.index in folders]
        body = _pin_warning(newest) + "".join(map(_recipe, usable)) + _wheel_table(newest)
    else:
        body = "<p>Every release has been withdrawn.</p>"
    items = (
        f'<li><a href="{manifest.release}/index.html">{manifest.release}</a>'
        + (f" (withdrawn: {escape(yanked)})" if yanked else "")
        + "</li>\n"
        for manifest, yanked in releases
    )
    page = Template(_template("site.html"))
    return page.substitute(body=body, releases="".join(items)).encode()


def _pin_warning(manifest: Manifest) -> str:
    """A release that has no higher version than its own loses to PyPI's project."""
    ours = (c.content.file for c in manifest.copies if c.content.file.startswith("flash_attn-"))
    if any(parse_wheel_filename(file)[1] > Version(manifest.version) for file in ours):
        return ""
    return (
        f"<p><strong>In each command, write <code>flash-attn=={escape(manifest.version)}</code>."
        "</strong> Without that version, pip takes another project of this name from PyPI.</p>"
    )


def _recipe(recipe: Recipe) -> str:
    text = re.sub(r"`([^`]*)`", r"<code>\1</code>", escape(recipe.text))
    blocks = [f"<small>{name}</small><pre>{escape(body)}</pre>" for name, body in recipe.files]
    blocks += [f"<pre>{escape(recipe.commands)}</pre>"] if recipe.commands else []
    return f"<h2>{escape(recipe.title)}</h2>\n<p>{text}</p>\n{''.join(blocks)}\n"


def _wheel_table(manifest: Manifest) -> str:
    rows = (
        f"<tr><td>{escape(wheel.name)}</td><td>{wheel.min_driver or ''}</td>"
        f"<td>{escape(_state(wheel) or 'Not recorded.')}</td></tr>\n"
        for wheel in manifest.wheels
    )
    head = "<tr><th>Wheel</th><th>Oldest driver</th><th>What has been run</th></tr>\n"
    return f"<h2>The wheels of {manifest.release}</h2>\n<table>\n{head}{''.join(rows)}</table>"
