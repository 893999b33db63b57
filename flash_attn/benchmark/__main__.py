"""Runs the benchmark."""

import sys

from flash_attn.benchmark.command import main

sys.exit(main())
