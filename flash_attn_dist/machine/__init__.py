"""What this machine has, as plain facts. `probe` gathers them; everything else only reads them."""

from flash_attn_dist.machine.facts import Driver, Gpu, Machine, minimum_driver
from flash_attn_dist.machine.host import probe
from flash_attn_dist.machine.nvidia import loaded_driver

__all__ = ["Driver", "Gpu", "Machine", "loaded_driver", "minimum_driver", "probe"]
