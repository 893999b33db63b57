"""Writes steps as a ninja file, and runs it."""

from __future__ import annotations

import os
import shlex
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from flash_attn_dist.build import step as step_script
from flash_attn_dist.errors import Problem


@dataclass(frozen=True)
class Step:
    """A command that makes `output` in the workspace."""

    output: str
    command: Sequence[str]
    subject: str  # for messages
    cached: Path | None = None
    inputs: Sequence[str] = ()
    weight: int = 1  # its share of the time


@dataclass(frozen=True)
class Outcome:
    succeeded: bool
    failed: list[Step]
    remarks: str  # ninja's own


def quoted(command: Sequence[str], windows: bool) -> str:
    """A command as a ninja value, such that every word arrives as it is."""
    if broken := [word for word in command if "\n" in word or "\r" in word]:
        raise Problem(f"ninja cannot pass on the line break in {broken[0]!r}", fix="rename it")
    return (subprocess.list2cmdline if windows else shlex.join)(command).replace("$", "$$")


def ninja_file(steps: Sequence[Step], windows: bool) -> str:
    lines = ["rule step", "  command = $line", "  description = $out"]
    runner = [sys.executable, "-I", "-S", step_script.__file__]
    for step in steps:
        command = [*runner, step.output, str(step.cached or "-"), *step.command]
        lines += [" ".join([f"build {step.output}: step", *step.inputs])]
        lines += [f"  line = {quoted(command, windows)}"]
    return "\n".join([*lines, ""])


def run_ninja(
    ninja: str,
    steps: Sequence[Step],
    folder: Path,
    jobs: int,
    environ: Mapping[str, str],
    on_end: Callable[[Step], None],
) -> Outcome:
    (folder / "build.ninja").write_bytes(os.fsencode(ninja_file(steps, os.name == "nt")))
    by_output = {step.output: step for step in steps}
    remarks = []
    with subprocess.Popen(
        [ninja, f"-j{jobs}"],
        cwd=folder,
        env={**environ, "NINJA_STATUS": ""},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
    ) as process:
        try:
            for line in process.stdout or ():
                if step := by_output.get(line.strip()):
                    on_end(step)
                else:
                    remarks.append(line)
        except BaseException:
            process.terminate()  # ninja passes it on to the compilers
            raise
    blamed = {word for line in remarks if line.startswith("FAILED: ") for word in line.split()}
    failed = [step for step in steps if step.output in blamed]
    return Outcome(process.returncode == 0, failed, "".join(remarks))
