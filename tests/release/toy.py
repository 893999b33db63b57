"""The toy project of the build's tests, with what a release needs besides."""

import re
import shutil

from tests.build.toy import REPOSITORY, make_toy


def make_releasable_toy(root):
    make_toy(root)
    shutil.copy(REPOSITORY / "build_matrix.yaml", root)
    shutil.copytree(REPOSITORY / "flash_attn_3_dist", root / "flash_attn_3_dist")
    header = root / "csrc/include/flash_attn.h"
    attention = r"FA_EXPORT int fa_(?!abi_version)[^;]*;"  # the toy defines none of these
    header.write_text(re.sub(attention, "", header.read_text()))
    return root
