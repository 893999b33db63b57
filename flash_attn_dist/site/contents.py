"""site.json: what a site has published, and when. Its indexes are written from this."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from flash_attn_dist.errors import Problem
from flash_attn_dist.site.index import Link

NAME = "site.json"
FORMAT = 1


@dataclass(frozen=True)
class Published:
    links: tuple[Link, ...]  # the release's part of simple/
    upload_time: str
    yanked: str | None = None  # the reason


def read_contents(site: Path) -> dict[str, Published]:
    """By release. A folder that is not yet a site has none."""
    file = site / NAME
    if not file.exists():
        return {}
    try:
        data = json.loads(file.read_bytes())
        if data["format"] != FORMAT:
            raise Problem(f"{file} is from a later flash-attn", fix="publish with that release")
        return {
            release: Published(
                tuple(Link(**link) for link in entry["links"]),
                entry["upload_time"],
                entry["yanked"],
            )
            for release, entry in data["releases"].items()
        }
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise Problem(f"{file} is damaged: {error!r:.200}", fix="restore it from a copy") from None


def contents_json(contents: dict[str, Published]) -> bytes:
    releases = {release: asdict(entry) for release, entry in contents.items()}
    return json.dumps({"format": FORMAT, "releases": releases}, indent=1).encode() + b"\n"
