"""How to install from a site with each tool. The site's page and docs/recipes.md show these, and
the tests run them. SITE stands for the site's address.
"""

from __future__ import annotations

from dataclasses import dataclass

from flash_attn_dist import INTERFACE_VERSION
from flash_attn_dist.remedies import ONLY_BINARY

_SIMPLE = "--extra-index-url SITE/simple"
_INDEX = f"{ONLY_BINARY} {_SIMPLE}"


@dataclass(frozen=True)
class Recipe:
    title: str
    text: str  # `code` is its only markup
    commands: str = ""
    files: tuple[tuple[str, str], ...] = ()  # a name, and the lines to add to that file
    index: str = "simple"  # the folder that it needs


def recipes(release: str) -> list[Recipe]:
    return [*_commands(release), *_projects(), *_hosts(release), *_other_pins()]


def _commands(release: str) -> list[Recipe]:
    return [
        Recipe(
            "pip",
            "This is for NVIDIA GPUs, with driver 525 or later. `-U` replaces an installed "
            "flash-attn from PyPI. `--only-binary` makes pip stop, and not build PyPI's project, "
            "if the address is wrong or the site lacks the version. With "
            "`PIP_EXTRA_INDEX_URL=SITE/simple` and `PIP_ONLY_BINARY=flash-attn` set, every pip "
            "command takes this flash-attn, also as a dependency.",
            f"pip install -U flash-attn {_INDEX}",
        ),
        Recipe(
            "uv pip",
            "`-P` upgrades this package alone; uv's `-U` would upgrade torch too.",
            f"uv pip install -P flash-attn flash-attn {_INDEX}",
        ),
        Recipe(
            "AMD GPUs",
            "This small wheel runs on the Triton of a ROCm torch 2.7 or later.",
            f"pip install -U flash-attn {ONLY_BINARY} --extra-index-url SITE/rocm",
            index="rocm",
        ),
        Recipe(
            "CUDA 13",
            "These wheels are smaller, and need driver 580 or later. To replace a CUDA 12 wheel of "
            "the same release, add `--force-reinstall --no-deps`.",
            f"pip install -U flash-attn {ONLY_BINARY} --extra-index-url SITE/cu13",
            index="cu13",
        ),
        Recipe(
            "The FlashAttention-3 interface",
            "An adapter adds it, on the same kernels.",
            f"pip install -U flash-attn flash-attn-3 {_INDEX}",
        ),
        Recipe(
            "The FlashAttention-4 interface",
            "This adapter has an index of its own, so that it never replaces the real flash-attn-4 "
            "unasked. Keep the whole version in the command. If you use flash-attn-3 too, add it "
            "to this command, so that both get the same flash-attn.",
            f"pip install flash-attn-4==4.0.0+{release} {_INDEX} "
            "--extra-index-url SITE/flash-attn-4",
            index="flash-attn-4",
        ),
    ]


def _projects() -> list[Recipe]:
    pdm_source = (
        '[[tool.pdm.source]]\nname = "flash-attn"\nurl = "SITE/simple"\n'
        'include_packages = ["flash-attn", "flash-attn-3"]'
    )
    return [
        Recipe(
            "Requirements with hashes",
            "The hashes cover the wheels of every platform.",
            "uv pip compile --generate-hashes --emit-index-url --emit-build-options "
            "requirements.in -o requirements.txt\npip install --require-hashes -r requirements.txt",
            (("requirements.in", f"{_SIMPLE}\n{ONLY_BINARY}\nflash-attn"),),
        ),
        Recipe(
            "uv add",
            "`--index` saves the index in pyproject.toml. Do not mark it `explicit`: uv would then "
            "lock PyPI's project wherever flash-attn is only a dependency of a dependency.",
            "uv add flash-attn --index flash-attn=SITE/simple",
            (("pyproject.toml", '[tool.uv]\nno-build-package = ["flash-attn"]'),),
        ),
        Recipe(
            "Poetry",
            "Add flash-attn like this even where only a dependency needs it.",
            "poetry source add --priority=explicit flash-attn SITE/simple\n"
            "poetry add --source flash-attn flash-attn",
        ),
        Recipe(
            "PDM",
            "The source serves these two names and no others.",
            "pdm add flash-attn",
            (("pyproject.toml", pdm_source),),
        ),
        Recipe(
            "pixi",
            "The workspace needs Python among its conda dependencies.",
            "pixi add --pypi flash-attn",
            (
                (
                    "pixi.toml",
                    '[pypi-options]\nextra-index-urls = ["SITE/simple"]\nno-build = ["flash-attn"]',
                ),
            ),
        ),
        Recipe(
            "Docker",
            "The build needs no compiler, CUDA toolkit or GPU.",
            files=(
                (
                    "Dockerfile",
                    "FROM python:3.12-slim\nRUN pip install --no-cache-dir torch\n"
                    f"RUN pip install --no-cache-dir -U flash-attn {_INDEX}",
                ),
            ),
        ),
    ]


def _hosts(release: str) -> list[Recipe]:
    ignoring_403 = '[[index]]\nurl = "SITE/simple"\nignore-error-codes = [403]'
    return [
        Recipe(
            "An air gap",
            "Run the first command on a connected machine with the same system and Python. Carry "
            "the folder over, and run the second.",
            f"pip download flash-attn {_INDEX} -d wheelhouse\n"
            "pip install -U flash-attn --no-index --find-links wheelhouse",
        ),
        Recipe(
            "A host with no folder index",
            "Some hosts, such as an S3 bucket's own endpoint, do not answer a folder's address "
            "with its index.html.",
            f"pip install -U flash-attn {ONLY_BINARY} --find-links SITE/links.html",
        ),
        Recipe(
            "uv, and a host that answers 403",
            "uv asks the site for every package. If the host answers 403 for a page that it does "
            "not have, as a bucket behind a CDN does, uv stops. This lets it go on to PyPI.",
            f"uv pip install -P flash-attn flash-attn {ONLY_BINARY}",
            (("uv.toml", ignoring_403),),
        ),
        Recipe(
            "pip's --uploaded-prior-to",
            "pip reads upload times only from a JSON index. If the host serves only HTML, pip "
            "stops with `does not provide upload-time metadata`. Install flash-attn alone "
            "first, and then the rest without the site.",
            f"pip install -U flash-attn --no-deps {_INDEX}\n"
            "pip install flash-attn --uploaded-prior-to DATE",
        ),
        Recipe(
            "A source build",
            "Build flags do nothing to a wheel, so ask for the source. Keep the whole version: "
            "without it, pip builds PyPI's project.",
            f"FLASH_ATTENTION_FORCE_BUILD=1 pip install flash-attn=={INTERFACE_VERSION}+{release} "
            f"--no-binary flash-attn --force-reinstall --no-deps --no-cache-dir {_SIMPLE}",
        ),
    ]


def _other_pins() -> list[Recipe]:
    def for_client(client: str, version: str, text: str) -> Recipe:
        return Recipe(client, text, f"pip install flash-attn=={version} {_INDEX}")

    ignores = "These releases ignore a flash-attn with a higher version."
    return [
        Recipe(
            "Overriding another pin",
            "For a library that pins a version which the site does not offer. In a uv project, put "
            "the same line in `tool.uv.override-dependencies`. pip has no overrides: install the "
            "library with `--no-deps` there.",
            f"uv pip install LIBRARY --override overrides.txt {_INDEX}",
            (("overrides.txt", f"flash-attn>={INTERFACE_VERSION}"),),
        ),
        Recipe(
            "A requirements file with the URL of FlashAttention's wheel",
            "A URL wins over every index, and would replace this package. The first command "
            "writes a copy of the file that has the plain name in its place.",
            r"sed -E 's/^[^#]*flash_attn-2[^ ;]*\.whl[^ ;]*/flash-attn/' requirements.txt "
            f"> ours.txt\npip install -r ours.txt {_INDEX}",
        ),
        for_client("xformers 0.0.32", "2.8.2", "It refuses a flash-attn with a higher version."),
        for_client(
            "Transformer Engine 2.15 to 2.18", "2.8.3", f"{ignores} From 2.19 on, no pin is needed."
        ),
        for_client("Transformer Engine 2.10 to 2.14", "2.8.2", ignores),
        for_client("Transformer Engine 2.6 to 2.9", "2.7.4.post1", ignores),
    ]
