"""The lists of files of PyTorch's index and of PyPI, in their real layout."""

from collections import defaultdict
from urllib.parse import quote

from flash_attn_dist.formats.systems import SYSTEMS


def torch_file(build):
    abi = "cp" + build.python.replace(".", "")
    return (
        f"torch-{build.torch}.0+{build.build}-{abi.rstrip('t')}-{abi}-{SYSTEMS[build.os].tag}.whl"
    )


def _write_page(folder, links):
    folder.mkdir(parents=True, exist_ok=True)
    anchors = (f'<a href="{link}">{link.rpartition("/")[2]}</a><br/>\n' for link in links)
    (folder / "index.html").write_text("<!DOCTYPE html>\n" + "".join(anchors))


def write_torch_index(folder, builds):
    """`folder` is served as /whl."""
    pages = defaultdict(list)
    for build in builds:
        for page in ("torch", f"{build.build}/torch"):
            pages[page].append(f"/whl/{build.build}/{quote(torch_file(build))}")
    for page, links in pages.items():
        _write_page(folder / page, links)


def write_pypi(folder, versions):
    _write_page(folder / "flash-attn", [f"/files/flash_attn-{v}.tar.gz" for v in versions])
