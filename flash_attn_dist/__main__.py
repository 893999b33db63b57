import sys

from flash_attn_dist.cli import main

sys.exit(main())
