"""The toy project of the build's tests, with what a release needs besides."""

import re
import shutil

from tests.build.toy import REPOSITORY, make_toy


def make_releasable_toy(root):
    make_toy(root)
    shutil.copy(REPOSITORY / "build_matrix.yaml", root)
    for adapter in REPOSITORY.glob("flash_attn_[0-9]_dist"):
        shutil.copytree(adapter, root / adapter.name, dirs_exist_ok=True)
    header = root / "csrc/include/flash_attn.h"
    undefined = r"FA_EXPORT [\w *]+ fa_(?!abi_version|build_record|last_error)[^;]*;"
    header.write_text(re.sub(undefined, "", header.read_text()))
    return root
