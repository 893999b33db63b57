"""The one kind of error that users see: what failed, why, and what to do."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator
from contextlib import contextmanager


class Problem(RuntimeError):
    """Something the user can mend. Commands print it without a traceback and exit with 1."""

    def __init__(self, what: str, *causes: str, fix: str = "") -> None:
        lines = [what, *(textwrap.indent(cause, "  ") for cause in causes)]
        super().__init__("\n".join([*lines, f"fix: {fix}"] if fix else lines))
        self.what = what
        self.causes = causes
        self.fix = fix


class NoLibrary(Problem):
    """No kernel library at hand can serve the GPU."""


@contextmanager
def exit_on_problem() -> Iterator[None]:
    """Wraps an entry point, so that a Problem becomes one message and exit status 1."""
    try:
        yield
    except Problem as problem:
        raise SystemExit(f"error: {problem}") from None


@contextmanager
def reported_os_errors() -> Iterator[None]:
    """For a command that writes many files, of which the error names the one at fault."""
    try:
        yield
    except OSError as error:
        raise Problem(str(error), fix="check that path, its permissions and the disk") from None
