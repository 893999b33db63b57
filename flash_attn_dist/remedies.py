"""The commands that messages recommend. None may lead to the other flash-attn, on PyPI."""

from __future__ import annotations

import os
import re
import shlex
import sys
from collections.abc import Mapping, Sequence
from typing import Literal
from urllib.parse import quote

from flash_attn_dist import RELEASE, VERSION
from flash_attn_dist.formats.installed import Installed

# pip and uv would otherwise reuse a wheel that they built under other settings.
REINSTALL = "pip install --force-reinstall --no-deps --no-cache-dir ."
# PyPI's project has only sdists. With this option, an installer fails and does not build one.
ONLY_BINARY = "--only-binary flash-attn"
FETCH = "python -m flash_attn_dist fetch"
OTHER_FAMILY = "report this output; meanwhile, set FLASH_ATTN_BACKEND to another family"

Shell = Literal["posix", "cmd", "powershell"]


def users_shell(system: str = sys.platform, environ: Mapping[str, str] = os.environ) -> Shell:
    """On Windows, Git Bash exports MSYSTEM and cmd exports PROMPT."""
    if system != "win32" or "MSYSTEM" in environ:
        return "posix"
    return "cmd" if "PROMPT" in environ else "powershell"


def command_line(words: Sequence[str], shell: Shell | None = None) -> str:
    """A command, quoted for the user's shell."""
    shell = shell or users_shell()
    if shell == "posix":
        return shlex.join(words)

    def quoted(word: str) -> str:
        if re.fullmatch(r"[\w%+./:=\\-]+", word):
            return word
        return f'"{word}"' if shell == "cmd" else "'" + word.replace("'", "''") + "'"

    line = " ".join(map(quoted, words))
    return f"& {line}" if line.startswith("'") else line


def with_settings(command: str, assignments: Sequence[str], shell: Shell | None = None) -> str:
    """A command line that runs under these NAME=value settings."""
    pairs = [assignment.partition("=")[::2] for assignment in assignments]
    shell = shell or users_shell()

    def assignment(name: str, value: str) -> str:
        if shell == "posix":
            return f"{name}={shlex.quote(value)} "
        return f'set "{name}={value}" && ' if shell == "cmd" else f"$env:{name}='{value}'; "

    return "".join(assignment(*pair) for pair in pairs) + command


def rebuild(*assignments: str) -> str:
    """How to compile again, with these NAME=value settings."""
    command = with_settings(REINSTALL, ["FLASH_ATTENTION_FORCE_BUILD=1", *assignments])
    return f"in this release's source folder, run `{command}`"


def _install_file(url: str, name: str) -> str:
    """By its address, since the place that holds a release's files may have no index."""
    address = f"{url.rstrip('/')}/{quote(name) if '://' in url else name}"
    return f"run `{command_line(['pip', 'install', '--force-reinstall', '--no-deps', address])}`"


def reinstall(installed: Installed) -> str:
    """How to get a clean copy: from the release that this one came from, if it came from one."""
    if installed.stamp.url is None:
        return f"in this release's source folder, run `{REINSTALL}`"
    # The sdist finds the wheel that fits by itself.
    name = installed.released_file() or f"flash_attn-{VERSION}.tar.gz"
    return _install_file(installed.stamp.url, name)


def install_as(installed: Installed, version: str) -> str:
    """How to get this same release under another of its versions, such as 2.8.2."""
    labelled = f"{version}+{RELEASE}"
    if installed.stamp.url and (name := installed.released_file(labelled)):
        return _install_file(installed.stamp.url, name)
    return (
        f"run `pip install flash-attn=={labelled} {ONLY_BINARY} --extra-index-url SITE/simple`, "
        "where SITE is a site that has this release"
    )
