"""From facts to problems, each with its remedy."""

from __future__ import annotations

from collections.abc import Iterator

from flash_attn_dist import OLDEST_TORCH, library, remedies
from flash_attn_dist.device_code import OLDEST_SM, driver_objection
from flash_attn_dist.doctor.clients import refusals
from flash_attn_dist.doctor.facts import Facts
from flash_attn_dist.errors import NoLibrary, Problem
from flash_attn_dist.settings import Settings
from flash_attn_dist.support.requires import FETCHING
from flash_attn_dist.support.values import numbers

_TOLERANCE = 0.03  # several times bf16's rounding of the trial's outputs
_TORCH_SITE = "https://pytorch.org/get-started/locally/"


def _torch(facts: Facts) -> Iterator[Problem]:
    trial, machine = facts.trial, facts.machine
    if trial.torch is None:
        if "No module named 'torch'" in (trial.failure or ""):
            yield Problem("torch is not installed", fix="pip install torch")
        else:
            fix = "pip install --force-reinstall torch"
            yield Problem("torch cannot be imported", trial.failure or "", fix=fix)
    elif numbers(trial.torch) < OLDEST_TORCH:
        yield Problem(f"torch {trial.torch} is older than 2.4", fix="pip install --upgrade torch")
    elif trial.device is None and machine.gpus:
        yield _unseen_nvidia_gpu(facts)
    elif trial.device is None and machine.amd_gpus:
        yield Problem(
            f"torch {trial.torch} cannot use the AMD {machine.amd_gpus[0]}",
            fix="check HIP_VISIBLE_DEVICES and your access to /dev/kfd"
            if trial.hip
            else f"install a ROCm build of torch: {_TORCH_SITE}",
        )


def _unseen_nvidia_gpu(facts: Facts) -> Problem:
    trial = facts.trial
    what = f"torch {trial.torch} cannot use the {facts.machine.gpus[0]}"
    if not trial.cuda:
        return Problem(what, "It has no CUDA.", fix=f"install a CUDA build of torch: {_TORCH_SITE}")
    if too_old := driver_objection(int(trial.cuda.split(".")[0]), facts.machine.driver):
        fix = f"update the driver, or install a torch for an older CUDA: {_TORCH_SITE}"
        return Problem(what, too_old, fix=fix)
    return Problem(what, fix="check CUDA_VISIBLE_DEVICES, and that the container was given the GPU")


def _install(facts: Facts, reinstall: str) -> Iterator[Problem]:
    if not facts.copies:
        yield Problem("the package flash_attn is not installed", fix=reinstall)
        return
    winner, *shadowed = facts.copies
    if not winner.ours or (shadowed and not winner.checkout):
        whose = "a copy of flash-attn" if winner.ours else "another project's flash_attn"
        yield Problem(
            f"{whose} in {winner.folder} is the one that Python imports",
            *(f"It hides the one in {copy.folder}." for copy in shadowed),
            fix=f"if it is stale, take {winner.folder} off the import path or delete "
            "its flash_attn* entries",
        )
    if len(winner.versions) > 1:
        yield Problem(
            f"{winner.folder} holds flash-attn {' and '.join(winner.versions)} at once",
            fix=f"run `pip uninstall -y flash-attn` until it finds nothing; then, {reinstall}",
        )
    extension = facts.origins.get("flash_attn_2_cuda")
    if extension and extension.suffix != ".py":
        yield Problem(f"{extension} is left from FlashAttention and hides ours", fix="delete it")


def _damage(facts: Facts, reinstall: str) -> Iterator[Problem]:
    for culprit in dict.fromkeys(damage.by for damage in facts.damage):
        files = [damage.file for damage in facts.damage if damage.by == culprit]
        listed = ", ".join(files[:4]) + (f" and {len(files) - 4} more" if files[4:] else "")
        if culprit:
            fix = f"run `pip uninstall -y {culprit.split()[0]}`; then, {reinstall}"
            yield Problem(f"{culprit} overwrote files of this package", listed, fix=fix)
        else:
            yield Problem("files of this package were changed or deleted", listed, fix=reinstall)


def _libraries(facts: Facts, settings: Settings, reinstall: str) -> Iterator[Problem]:
    machine = facts.machine
    native = [gpu for gpu in dict.fromkeys(machine.gpus) if gpu.sm >= OLDEST_SM]
    if settings.backend in ("triton", "reference") or settings.triton_amd:
        return
    for gpu in native:
        try:
            library.choose(facts.libraries, facts.fingerprint, gpu, machine.driver, settings)
        except NoLibrary as problem:
            yield problem
    if native:
        return
    # With no GPU to serve, a stale or damaged library is still worth knowing of.
    for path, record in facts.libraries.items():
        if refusal := library.refusal(path, record, facts.fingerprint, [], None, settings):
            yield Problem("a kernel library would be refused", refusal, fix=reinstall)


def _call(facts: Facts, reinstall: str) -> Iterator[Problem]:
    trial = facts.trial
    if trial.failure:
        message, _, fix = trial.failure.partition("\nfix: ")
        yield Problem("the attention call failed", message, fix=fix or reinstall)
    elif trial.error is not None and not trial.error <= _TOLERANCE:
        yield Problem(
            f"the {trial.backend} backend is wrong by {trial.error:.2g}", fix=remedies.OTHER_FAMILY
        )


def _einops(facts: Facts) -> Iterator[Problem]:
    if "einops" in facts.missing:
        yield Problem(
            "einops is not installed",
            "flash_attn.bert_padding needs it, and transformers imports that.",
            fix="pip install einops",
        )


def diagnose(facts: Facts, settings: Settings) -> list[Problem]:
    """A failed call is listed only if nothing else explains it."""
    reinstall = remedies.reinstall(facts.installed)
    causes = [
        *_torch(facts),
        *_install(facts, reinstall),
        *_damage(facts, reinstall),
        *_libraries(facts, settings, reinstall),
    ]
    gates = refusals(facts.gates, facts.installed, settings)
    return [*(causes or _call(facts, reinstall)), *_einops(facts), *gates]


def warnings(facts: Facts, settings: Settings) -> list[str]:
    found = settings.check()
    if absent := [name for name in facts.missing if name in FETCHING]:
        found.append(f"`flash-attn fetch` needs `pip install {' '.join(absent)}`")
    return found
