"""Which NCCL settings a worker gets, and which values NCCL would ignore."""

import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path

from ray_resilience.errors import ConfigError

PREFIXES = ("NCCL_", "TORCH_NCCL_")

# These name a machine's own interfaces, files or installed software.
_HOST_SPECIFIC = re.compile(
    r"NCCL_(.*IFNAME|.*_HCA|IB_GID_INDEX|IB_ADDR_(FAMILY|RANGE)|SOCKET_FAMILY|HOSTID|COMM_ID|RAS_ADDR"
    r"|(TOPO|GRAPH|CONF)_FILE|.*(_PATH|_DIR|_HOME|_ROOT|_LIBRARY)|HOME|ROOT|VERSION)"
)
_INTEGER = re.compile(r"[+-]?(0[xX][0-9a-fA-F]+|\d+)")
_INTEGER_SETTINGS = re.compile(
    r"NCCL_(.*_(DISABLE|ENABLE|NTHREADS|NCHANNELS|CTAS)|NTHREADS|BUFFSIZE|CROSS_NIC|NSOCKS_PERTHREAD|NET_GDR_READ"
    r"|IB_(TIMEOUT|RETRY_CNT|GID_INDEX|SL|TC|QPS_PER_CONNECTION))"
    r"|TORCH_NCCL_(ASYNC_ERROR_HANDLING|HEARTBEAT_TIMEOUT_SEC|TRACE_BUFFER_SIZE)"
)
_DISTANCE_SETTINGS = ("NCCL_P2P_LEVEL", "NCCL_NET_GDR_LEVEL")
_DISTANCES = ("LOC", "NVL", "NVB", "C2C", "PIX", "PXB", "P2C", "PXN", "PHB", "SYS")
_DEBUG_LEVELS = ("NONE", "VERSION", "ERROR", "WARN", "INFO", "ABORT", "TRACE")


def objection(name: str, value: str) -> str | None:
    """Say why NCCL would not honour a value, or return None."""
    if name in _DISTANCE_SETTINGS and value not in _DISTANCES and not value.isdecimal():
        good = value.strip().upper() if value.strip().upper() in _DISTANCES else "NVL"
        expected = f"one of {', '.join(_DISTANCES)} in capitals, such as {good!r}"
    elif name == "NCCL_DEBUG" and value.upper() not in _DEBUG_LEVELS:
        expected = f"one of {', '.join(_DEBUG_LEVELS)}, such as 'INFO'"
    elif _INTEGER_SETTINGS.fullmatch(name) and not _INTEGER.fullmatch(value.strip()):
        expected = "a whole number, such as '1'"
    else:
        return None
    return f"NCCL would not honour {name}={value!r}. Use {expected}."


def checked(nccl_env: object) -> dict[str, str]:
    """Return the user's ``nccl_env`` as strings, or raise ``ConfigError``."""
    example = 'nccl_env={"NCCL_P2P_LEVEL": "NVL"}'
    if not isinstance(nccl_env, Mapping):
        raise ConfigError(f"nccl_env must be a dict, not {nccl_env!r}. For example: {example}")
    settings = {}
    for name, value in nccl_env.items():
        if not isinstance(name, str) or not name.startswith(PREFIXES) or not re.fullmatch(r"[A-Z0-9_]+", name):
            raise ConfigError(
                f"nccl_env has the key {name!r}, but NCCL's names are in capitals and start with NCCL_ or TORCH_NCCL_, "
                f"as in {example}. Other variables belong in RunConfig(worker_runtime_env=...)."
            )
        if not isinstance(value, str | int) or "\0" in str(value):
            raise ConfigError(f"nccl_env[{name!r}] must be a string or an integer, not {value!r}, as in {example}")
        settings[name] = value if isinstance(value, str) else str(int(value))
        if reason := objection(name, settings[name]):
            raise ConfigError(f"nccl_env: {reason}")
    return settings


def settings_in(environment: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in environment.items() if name.startswith(PREFIXES) and value}


def resolve(
    explicit: Mapping[str, str], node: Mapping[str, str], driver: Mapping[str, str], node_files: Collection[str] = ()
) -> dict[str, str]:
    """Return a worker's settings: ``explicit`` wins, then the node's own, then the driver's portable ones."""
    portable = {
        name: value
        for name, value in settings_in(driver).items()
        if not _HOST_SPECIFIC.fullmatch(name) and name not in node_files
    }
    return {**portable, **settings_in(node), **explicit}


def names_in_config_files() -> set[str]:
    """Return the settings in this node's ``nccl.conf`` files, which a variable from the driver would override."""
    names = set()
    for path in (os.environ.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf"), "/etc/nccl.conf"):
        try:
            names.update(re.findall(r"^(NCCL_\w+)=", Path(path).read_text(errors="replace"), re.MULTILINE))
        except OSError:
            continue
    return names
