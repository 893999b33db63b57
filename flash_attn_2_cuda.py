"""The name under which libraries such as xformers import `flash_attn.api.extension`."""

import sys

from flash_attn.api import extension

sys.modules[__name__] = extension
