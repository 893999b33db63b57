"""Plans from plain facts, with no tool on disk."""

from flash_attn_dist.build.plan import Tools, make_plan
from flash_attn_dist.build.spec import destination, make_spec
from flash_attn_dist.build.toolkit_choice import choose_toolkit
from flash_attn_dist.settings import DISABLE_PREFIX, Settings
from tests.build.fakes import machine, toolkit

# A real user's flags, which leave bf16 at head size 128 with backward, for Hopper alone.
USERS_FLAGS = (
    *("SPLIT", "LOCAL", "PAGEDKV", "FP16", "FP8", "APPENDKV", "VARLEN", "PACKGQA", "SOFTCAP"),
    *("HDIM64", "HDIM96", "HDIM192", "HDIM256", "SM80"),
)


def disabling(*flags):
    return {DISABLE_PREFIX + flag: "TRUE" for flag in flags}


def plan_for(release="13.0", host=None, archs="", **environ):
    settings = Settings({"FLASH_ATTN_CUDA_ARCHS": archs, **environ})
    target = destination(host or machine(), settings)
    spec = make_spec(target, settings)
    chosen, _, _ = choose_toolkit([toolkit(release)], spec, target, settings, lambda kit: None)
    return make_plan(spec, target, settings, Tools(toolkit=chosen))
