"""Libraries' slow first calls whose answer depends on the machine alone."""

import sys


def make() -> None:
    """Make those of the libraries that are loaded. Each library keeps its own answer."""
    if probe_cpu := getattr(sys.modules.get("deepspeed.ops.op_builder.builder"), "_cpu_info", None):
        probe_cpu()
