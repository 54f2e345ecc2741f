"""The releases of other libraries whose private names we are known to match."""

from importlib import metadata

from packaging.version import Version

from ray_resilience.errors import ConfigError

SUPPORTED = {
    "ray": ("2.61", "2.61"),
    "torch": ("2.13", "2.13"),
    "transformers": ("5.27", "5.27"),
    "accelerate": ("1.16", "1.16"),
    "deepspeed": ("0.20", "0.20"),
}
"""The oldest and the newest minor release that the tests have passed with."""


def installed(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def standing(package: str, version: str) -> int:
    """Return -1 if a version is too old, 1 if it is newer than any tested, and otherwise 0."""
    oldest, newest = (Version(end).release for end in SUPPORTED[package])
    minor = Version(version).release[:2]
    return -1 if minor < oldest else int(minor > newest)


def requirement(package: str) -> str:
    oldest, newest = SUPPORTED[package]
    major, minor = Version(newest).release
    return f"{package}>={oldest},<{major}.{minor + 1}"


def require(*packages: str) -> None:
    for package in packages:
        if (version := installed(package)) and standing(package, version) < 0:
            raise ConfigError(
                f'ray-resilience does not support {package} {version}. Upgrade: pip install "{requirement(package)}"'
            )
