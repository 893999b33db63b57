import re
import shutil

import pytest

from flash_attn_dist import RELEASE
from flash_attn_dist.cli import main
from flash_attn_dist.site.recipes import recipes
from tests.build.toy import REPOSITORY
from tests.site.recipes_page import as_markdown


@pytest.fixture
def tree(tmp_path, monkeypatch):
    patterns = ("*.*", "docs/*.md", "scripts/*", "flash_attn*dist/*.*", ".github/*/*")
    for file in (file for pattern in patterns for file in REPOSITORY.glob(pattern)):
        if file.is_file() and file.suffix != ".so":
            copy = tmp_path / file.relative_to(REPOSITORY)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, copy)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_one_command_raises_the_release_everywhere(tree):
    assert main(["bump", "v7.10.0"]) == 0
    texts = {file: file.read_text() for file in tree.rglob("*") if file.is_file()}
    assert 'RELEASE = "7.10.0"' in texts[tree / "flash_attn_dist/__init__.py"]
    assert '"flash-attn==2.8.3+7.10.0"' in texts[tree / "flash_attn_3_dist/pyproject.toml"]
    assert all(
        as_markdown(recipe) in texts[tree / "docs/recipes.md"] for recipe in recipes("7.10.0")
    )
    # In a sentence or a heading, the old number goes on meaning the old release.
    left = re.compile(rf"[^ ]{re.escape(RELEASE)}")
    assert [file.name for file, text in texts.items() if left.search(text)] == []


@pytest.mark.parametrize("number", [RELEASE, "0.0.9", "9.1", "9.01.0", "2.8.3+9.0.0"])
def test_only_a_later_release_is_taken(tree, number):
    with pytest.raises(SystemExit, match="is not a later release"):
        main(["bump", number])
