"""Which NCCL settings a worker gets, and which values NCCL would ignore."""

import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path

from ray_resilience.errors import ConfigError

PREFIXES = ("NCCL_", "TORCH_NCCL_", "TORCH_FR_")

# These name a machine's own interfaces, processors, files or installed software.
_HOST_SPECIFIC = re.compile(
    r"NCCL_(.*IFNAME|.*_HCA|IB_(.*_)?GID_INDEX|IB_ADDR_(FAMILY|RANGE)|SOCKET_FAMILY|HOSTID|COMM_ID|RAS_ADDR"
    r"|NET_FORCE_MERGE|MNNVL_(UUID|CLIQUE_ID)|VERSION)"
    r"|.*_(FILE|PATH|DIR|HOME|ROOT|LIB|LIBRARY|PLUGIN|CPUSET)(?<!_RANKS_PER_ROOT)"
)
_THE_SAME_EVERYWHERE = ("none", "/dev/stdout", "/dev/stderr", "/dev/null")

# NCCL reads these with strtoll, so any word means 0. Plugins may read theirs in other ways.
_SWITCHES = re.compile(
    r"NCCL_((P2P|P2P_DIRECT|SHM|IB|NVB|PXN|NVTX|GDR_FLUSH|GRAPH_HELPER|RMA)_DISABLE|CROSS_NIC|NET_GDR_READ"
    r"|(NVLS|COLLNET|CUMEM|CUMEM_HOST|DMABUF|MNNVL|RAS|PAT|GDRCOPY|OOB_NET|IB_ECE|P2P_READ|WIN|GIN)_ENABLE)"
)
_INTEGERS = re.compile(
    r"NCCL_((SOCKET_|LL128_)?NTHREADS|(MIN|MAX)_((P2P_)?NCHANNELS|CTAS)|NVLS_NCHANNELS|BUFFSIZE|NSOCKS_PERTHREAD"
    r"|IB_(TIMEOUT|RETRY_CNT|GID_INDEX|SL|TC|QPS_PER_CONNECTION))"
)
# torch reads these itself, and raises on a value that it cannot parse, an empty one included.
_TORCH_INTEGERS = re.compile(
    r"(TORCH_)?NCCL_ASYNC_ERROR_HANDLING|TORCH_NCCL_(HEARTBEAT_TIMEOUT_SEC|TRACE_BUFFER_SIZE)|TORCH_FR_BUFFER_SIZE"
)
_TORCH_SWITCHES = re.compile(
    r"(TORCH_)?NCCL_(BLOCKING_WAIT|DESYNC_DEBUG|ENABLE_TIMING)|TORCH_FR_CPP_STACK"
    r"|TORCH_NCCL_(CUDA_EVENT_CACHE|DUMP_ON_TIMEOUT|ENABLE_MONITORING|HIGH_PRIORITY|NAN_CHECK|TRACE_CPP_STACK)"
)
_DECIMAL = re.compile(r"[+-]?\d+(\.0*)?", re.ASCII)
_HEXADECIMAL = re.compile(r"[+-]?0[xX][0-9a-fA-F]+")
_OFF = ("0", "f", "false", "n", "no", "none", "off", "disable", "disabled")
_TORCH_BOOLEANS = ("0", "f", "false", "n", "no", "1", "t", "true", "y", "yes")
_DISTANCE_SETTINGS = ("NCCL_P2P_LEVEL", "NCCL_NET_GDR_LEVEL")
_DISTANCES = ("LOC", "NVL", "NVB", "C2C", "PIX", "PXB", "P2C", "PXN", "PHB", "SYS")
_DEBUG_LEVELS = ("NONE", "VERSION", "ERROR", "WARN", "INFO", "ABORT", "TRACE")


def objection(name: str, value: str) -> str | None:
    """Say why a value would not do what it says, or return None. An empty one leaves the default."""
    expected = _expected_instead(name, value) if value else None
    return expected and f"NCCL would not honour {name}={value!r}. Use {expected}."


def _expected_instead(name: str, value: str) -> str | None:
    word = value.strip()
    is_decimal, means_off = bool(_DECIMAL.fullmatch(word)), word.lower() in _OFF
    is_number = is_decimal or bool(_HEXADECIMAL.fullmatch(word))
    if name in _DISTANCE_SETTINGS and value not in _DISTANCES and not (is_number and value[0].isdecimal()):
        good = word.upper() if word.upper() in _DISTANCES else "NVL"
        return f"one of {', '.join(_DISTANCES)} in capitals, such as {good!r}"
    if name == "NCCL_DEBUG" and value.upper() not in _DEBUG_LEVELS and not means_off:
        return f"one of {', '.join(_DEBUG_LEVELS)}, such as 'INFO'"
    if _SWITCHES.fullmatch(name) and not is_number and not means_off:
        return "'1' or '0': NCCL reads any word as 0"
    if (_INTEGERS.fullmatch(name) and not is_number) or (_TORCH_INTEGERS.fullmatch(name) and not is_decimal):
        return "a whole number, such as '1'"
    if _TORCH_SWITCHES.fullmatch(name) and value.lower() not in _TORCH_BOOLEANS:
        return "'1' or '0'"
    return None


def checked(nccl_env: object) -> dict[str, str]:
    """Return the user's ``nccl_env`` as strings, or raise ``ConfigError``."""
    example = 'nccl_env={"NCCL_P2P_LEVEL": "NVL"}'
    if not isinstance(nccl_env, Mapping):
        raise ConfigError(f"nccl_env must be a dict, not {nccl_env!r}. For example: {example}")
    settings = {}
    for name, value in nccl_env.items():
        if not isinstance(name, str) or not name.startswith(PREFIXES) or not re.fullmatch(r"[A-Z0-9_]+", name):
            raise ConfigError(
                f"nccl_env has the key {name!r}, but NCCL's names are in capitals and start with NCCL_, TORCH_NCCL_ "
                f"or TORCH_FR_, as in {example}. Other variables belong in RunConfig(worker_runtime_env=...)."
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
        if not describes_one_machine(name, value) and name not in node_files
    }
    return {**portable, **settings_in(node), **explicit}


def describes_one_machine(name: str, value: str) -> bool:
    is_specific = bool(_HOST_SPECIFIC.fullmatch(name)) or value.startswith(("/", "~/", "./"))
    return is_specific and value.lower() not in _THE_SAME_EVERYWHERE


def apply(settings: Mapping[str, str]) -> None:
    """Put them into this process's environment."""
    for name, value in settings.items():
        is_torchs = name.startswith("TORCH_") or _TORCH_INTEGERS.fullmatch(name) or _TORCH_SWITCHES.fullmatch(name)
        if value or not is_torchs:
            os.environ[name] = value
        else:
            os.environ.pop(name, None)


def names_in_config_files() -> set[str]:
    """Return the settings in this node's ``nccl.conf`` files, which a variable from the driver would override."""
    names = set()
    for path in (os.environ.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf"), "/etc/nccl.conf"):
        try:
            names.update(re.findall(r"^(NCCL_\w+)=", Path(path).read_text(errors="replace"), re.MULTILINE))
        except OSError:
            continue
    return names
