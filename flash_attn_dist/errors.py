"""The one kind of error that users see: what failed, why, and what to do."""

from __future__ import annotations

import textwrap


class Problem(RuntimeError):
    """Something the user can mend. Commands print it without a traceback and exit with 1."""

    def __init__(self, what: str, *causes: str, fix: str = "") -> None:
        lines = [what, *(textwrap.indent(cause, "  ") for cause in causes)]
        super().__init__("\n".join([*lines, f"fix: {fix}"] if fix else lines))
        self.what = what
        self.causes = causes
        self.fix = fix
