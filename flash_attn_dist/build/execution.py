"""Runs steps to the end: reuses cached objects, shows progress, and backs off when memory ends."""

from __future__ import annotations

import shlex
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from flash_attn_dist.build.diagnostics import explain_failure, ran_out_of_memory
from flash_attn_dist.build.ninja import Step, run_ninja
from flash_attn_dist.build.step import STATUS
from flash_attn_dist.terminal import progress, say

_BAR = "{desc} {percentage:3.0f}% |{bar:20}| {elapsed} so far, {remaining} left"


@dataclass(frozen=True)
class Execution:
    ninja: str
    nvcc_version: str
    folder: Path  # the workspace
    log: Path
    environ: Mapping[str, str]

    def run(self, steps: Sequence[Step], jobs: int) -> None:
        pending = [step for step in steps if not self._restore(step)]
        if reused := len(steps) - len(pending):
            say(f"reusing {reused} of {len(steps) - 1} objects")
        while failures := self._attempt(pending, jobs):
            errors = [failure for failure in failures if not ran_out_of_memory(failure[1])]
            if errors or jobs == 1:
                raise explain_failure(*(errors or failures)[0], self.nvcc_version, self.log)
            pending = [step for step in pending if not self._restore(step)]
            jobs = max(1, min(jobs, len(pending)) // 2)
            say(f"a compiler was killed, probably for memory; going on with {jobs} job(s)")

    def _restore(self, step: Step) -> bool:
        """Bring a step's object and messages from the cache, if it has them."""
        if step.cached is None:
            return False
        try:
            for suffix in (".log", ""):
                kept = Path(f"{step.cached}{suffix}")
                shutil.copyfile(kept, self.folder / f"{step.output}{suffix}")
                with suppress(PermissionError):  # another user's, in a shared cache
                    kept.touch()
        except FileNotFoundError:
            return False
        return True

    def messages(self, step: Step) -> str:
        file = self.folder / f"{step.output}.log"
        return file.read_text(errors="replace") if file.exists() else ""

    def _attempt(self, steps: Sequence[Step], jobs: int) -> list[tuple[str, str]]:
        """Run ninja once. Returns the subject and the output of each step that failed."""
        total = sum(step.weight for step in steps)
        with (
            self.log.open("a", encoding="utf-8", errors="replace", buffering=1) as log,
            progress("compiling", total=total, bar_format=_BAR, smoothing=0) as bar,
        ):

            def on_end(step: Step) -> None:
                log.write(f"$ {shlex.join(step.command)}\n{self.messages(step)}")
                bar.update(step.weight)

            outcome = run_ninja(self.ninja, steps, self.folder, jobs, self.environ, on_end)
            log.write(outcome.remarks)
        failures = [(step.subject, self._last_words(step)) for step in outcome.failed]
        return [] if outcome.succeeded else failures or [("the library", outcome.remarks)]

    def _last_words(self, step: Step) -> str:
        """Messages without a status mean that the step's runner was itself killed."""
        messages = self.messages(step)
        return messages if f"\n{STATUS} " in messages else f"{messages}\nKilled"
