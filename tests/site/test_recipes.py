"""Each recipe, with the real tool."""

import re

import pytest

from flash_attn_dist import RELEASE
from flash_attn_dist.formats.manifest import sha256_of
from flash_attn_dist.site.recipes import recipes
from tests.build.toy import REPOSITORY
from tests.site.conftest import need
from tests.site.recipes_page import as_markdown

RECIPES = {recipe.title: recipe for recipe in recipes(RELEASE)}
# test_real_releases.py and test_hosts.py follow these.
ELSEWHERE = ("A source build", "uv, and a host that answers 403", "pip's --uploaded-prior-to")
PROJECT = '[project]\nname = "app"\nversion = "1"\nrequires-python = ">=3.10"\n'
POETRY = (
    '[tool.poetry]\npackage-mode = false\n[[tool.poetry.source]]\nname = "mirror"\nurl = "PYPI"\n'
)
PIXI = """[workspace]
channels = ["conda-forge"]
platforms = ["linux-64"]
conda-pypi-map = {}
[dependencies]
python = "3.12.*"
"""
THEIRS = "PYPI/v2.8.3/flash_attn-2.8.3%2Bcu12torch2.8cxx11abiTRUE-cp311-cp311-linux_x86_64.whl"
URLS = f"""torch
# {THEIRS}
{THEIRS}
flash-attn @ {THEIRS}#sha256=00 ; python_version >= "3"
"""
# A project as it is before the recipe.
BEFORE = {
    "uv add": {"pyproject.toml": PROJECT},
    "Poetry": {"pyproject.toml": PROJECT + POETRY},
    "PDM": {"pyproject.toml": PROJECT + "[tool.pdm]\ndistribution = false\n"},
    "pixi": {"pixi.toml": PIXI},
    "A requirements file with the URL of FlashAttention's wheel": {"requirements.txt": URLS},
}
VERSIONS = {
    "The FlashAttention-4 interface": "2.8.3",
    "xformers 0.0.32": "2.8.2",
    "Transformer Engine 2.15 to 2.18": "2.8.3",
    "Transformer Engine 2.10 to 2.14": "2.8.2",
    "Transformer Engine 2.6 to 2.9": "2.7.4.post1",
}


def follow(recipe, user, site_url, pypi_url=""):
    def filled(text):
        return text.replace("SITE", site_url).replace("PYPI", pypi_url)

    files = dict(BEFORE.get(recipe.title, {}))
    for name, lines in recipe.files:
        files[name] = f"{files.get(name, '')}{lines}\n"
    if "pixi.toml" in files:
        files["pixi.toml"] += 'index-url = "PYPI"\n'
        user.venv = user.folder / ".pixi/envs/default"
    for name, text in files.items():
        (user.folder / name).write_text(filled(text))
    script = recipe.commands or "\n".join(re.findall(r"(?m)^RUN (.*)", files["Dockerfile"]))
    need(re.search(r"(?m)^(?:\S+=\S+ )?(\S+)", script)[1])
    return user.run(filled(script).replace("LIBRARY", "needs-263").replace("DATE", "2999-01-01"))


@pytest.mark.slow
@pytest.mark.parametrize("title", [title for title in RECIPES if title not in ELSEWHERE])
def test_recipe(user, site, pypi, title):
    follow(RECIPES[title], user, site.url, pypi.url)
    assert user.version() == f"{VERSIONS.get(title, '2.8.3.post99')}+{RELEASE}"
    assert user.cuda == {"AMD GPUs": "None", "CUDA 13": "13"}.get(title, "12")
    if "hashes" in title:  # of the Linux and the Windows wheel
        locked = (user.folder / "requirements.txt").read_text()
        wheels = (site.folder / RELEASE).glob("flash_attn-2.8.3.post99*cu12*.whl")
        assert [sha256_of(wheel) in locked for wheel in wheels] == [True, True]
    for number in re.findall(r"FlashAttention-(\d)", title):
        assert user.version(f"flash-attn-{number}").startswith(f"{number}.0.0+{RELEASE}")


def test_the_docs_hold_the_recipes():
    docs = (REPOSITORY / "docs/recipes.md").read_text(encoding="utf-8")
    assert "\n\n".join(map(as_markdown, RECIPES.values())) in docs


def test_the_readme_has_the_first_recipe():
    assert RECIPES["pip"].commands in (REPOSITORY / "README.md").read_text(encoding="utf-8")
