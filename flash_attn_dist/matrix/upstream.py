"""What PyTorch's index and PyPI publish. Only their lists of files are read."""

from __future__ import annotations

import html
import re
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote, urljoin, urlsplit

from packaging.utils import parse_sdist_filename, parse_wheel_filename
from packaging.version import Version

from flash_attn_dist import OLDEST_TORCH
from flash_attn_dist.errors import Problem
from flash_attn_dist.fetch.address import Url, parse_address
from flash_attn_dist.fetch.download import NotFound, Refused, read_remote
from flash_attn_dist.formats.systems import system_of
from flash_attn_dist.matrix.model import ROCM, Matrix, TorchBuild

_ANCHOR = re.compile(r"""<a\s[^>]*?href=["']([^"']+)["'][^>]*>""", re.IGNORECASE)
_BUILD_FOLDER = re.compile(r"/(?:cu([0-9]{2})([0-9])|(rocm[0-9]+(?:\.[0-9]+)+))/")


def _links(index: str, project: str) -> list[str]:
    """The URL's path of each file that is not yanked."""
    address = parse_address(index, exact=True)
    if isinstance(address, Url):
        base, page = f"{address}/{project}/", b"".join(read_remote(address, f"{project}/"))
    else:
        file = Path(address, project, "index.html")
        if not file.is_file():
            raise NotFound(f"{file} is not there")
        base, page = file.as_uri(), file.read_bytes()
    anchors = _ANCHOR.finditer(page.decode(errors="replace"))
    live = (html.unescape(found[1]) for found in anchors if "data-yanked" not in found[0])
    return [unquote(urlsplit(urljoin(base, href)).path) for href in live]


def _unreadable(key: str, problem: Problem) -> Problem:
    fix = f"check the network, and `{key}` in the matrix"
    return Problem(problem.what, *problem.causes, fix=fix)


def builds_in(path: str, cuda: str | None = None) -> Iterator[TorchBuild]:
    """What one file is a build of. Its folder gives the CUDA, which some names leave out."""
    if cuda is None and (folder := _BUILD_FOLDER.search(path)):
        cuda = folder[3] or f"{folder[1]}.{folder[2]}"
    name = path.rpartition("/")[2]
    try:
        project, version, _, tags = parse_wheel_filename(name)
    except ValueError:
        return
    system = system_of(name)
    if not (cuda and system) or project != "torch" or version.is_prerelease:
        return
    if version.local in (None, TorchBuild("", cuda, "", "").build):
        for tag in tags:
            python = re.fullmatch(r"cp3(1[0-9]|[2-9][0-9])(t?)", tag.abi)
            if python and version.release >= OLDEST_TORCH:
                torch = f"{version.major}.{version.minor}"
                yield TorchBuild(torch, cuda, f"3.{python[1]}{python[2]}", system.name)


def torch_builds(matrix: Matrix) -> set[TorchBuild]:
    """The page of all builds shows which exist, but each build's own page is what pip reads."""
    template = matrix.torch_index
    if template is None or "{build}" not in template:
        raise Problem(
            "the matrix does not say where PyTorch publishes its builds",
            fix="add `torch_index: https://download.pytorch.org/whl/{build}`",
        )
    try:
        overview = _links(template.partition("{build}")[0], "torch")
        seen = [*(build for path in overview for build in builds_in(path)), *matrix.cells]
        found: set[TorchBuild] = set()
        for name, cuda in sorted({(build.build, build.cuda) for build in seen}):
            try:
                paths = _links(template.replace("{build}", name), "torch")
            except (NotFound, Refused):  # S3 answers 403 for a page that is not there
                continue
            found.update(build for path in paths for build in builds_in(path, cuda))
    except Problem as problem:
        raise _unreadable("torch_index", problem) from None
    if not found:
        raise _unreadable("torch_index", Problem(f"{template} lists no CUDA or {ROCM} torch"))
    return found


def pypi_versions(matrix: Matrix) -> set[Version]:
    """The versions of the other flash-attn that an installer may take."""
    try:
        names = [path.rpartition("/")[2] for path in _links(matrix.pypi_index, "flash-attn")]
    except Problem as problem:
        raise _unreadable("pypi_index", problem) from None
    versions = set()
    for name in names:
        parse = parse_wheel_filename if name.endswith(".whl") else parse_sdist_filename
        try:
            versions.add(parse(name)[1])
        except ValueError:
            continue
    return {version for version in versions if not version.is_prerelease}
