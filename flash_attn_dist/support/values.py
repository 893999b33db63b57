"""Parsers for settings as people type them. Each raises ValueError with what it expects."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Callable
from pathlib import Path

_BOOLEANS = {"1": True, "true": True, "yes": True, "on": True}
_BOOLEANS |= {"0": False, "false": False, "no": False, "off": False}
QUOTES = "\"'\u2018\u2019\u201c\u201d"


def unquote(text: str) -> str:
    """Drop the spaces and the pair of quotes that Dockerfiles and cmd.exe leave in a value."""
    text = text.strip()
    if len(text) > 1 and {text[0], text[-1]} <= set(QUOTES) and text[0] not in text[1:-1]:
        return text[1:-1].strip()
    return text


def censor(message: str) -> str:
    """A text without the password or the token of any URL in it."""
    return re.sub(r"(?<=://)\S*(?=@)|(?<=\?)\S+", "***", message)


def boolean(text: str) -> bool:
    if text.lower() not in _BOOLEANS:
        raise ValueError("one of " + ", ".join(_BOOLEANS))
    return _BOOLEANS[text.lower()]


def integer(least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not re.fullmatch(r"[0-9]{1,12}", text) or int(text) < least:
            raise ValueError(f"a whole number, {least} or more")
        return int(text)

    return parse


def choice(*names: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text.lower() not in names:
            raise ValueError("one of " + ", ".join(names))
        return text.lower()

    return parse


def matching(pattern: str, expected: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(expected)
        return text

    return parse


def path(text: str) -> Path:
    # Unlike Path.expanduser, this leaves a "~" that it cannot resolve as it is.
    return Path(os.path.expanduser(text)).absolute()  # noqa: PTH111


def words(text: str) -> tuple[str, ...]:
    """A list with any mix of separators and stray quotes: `80;90`, `"8.0" "8.6"`, `[80, 90]`."""
    return tuple(re.findall(rf"[^\s;,\[\]{QUOTES}]+", text))


def numbers(version: str) -> tuple[int, ...]:
    """Orders versions such as 2.8.3 and 2.8.3.post1, for code that must run without `packaging`."""
    return tuple(map(int, re.findall(r"[0-9]+", version)))


def command(text: str) -> tuple[str, ...]:
    """A program's path, which may hold spaces, or a program with arguments."""
    if path(text).is_file() and os.sep in text:
        return (str(path(text)),)
    return arguments(text)


def arguments(text: str) -> tuple[str, ...]:
    try:
        return tuple(unquote(word) for word in shlex.split(text, posix=os.name != "nt"))
    except ValueError:
        raise ValueError("words whose quotes are closed") from None
