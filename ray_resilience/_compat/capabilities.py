"""What the installed releases can do. Read from their versions, so that the doctor need not import them."""

from dataclasses import dataclass

from packaging.version import Version

from ray_resilience._compat import versions


@dataclass(frozen=True)
class Capability:
    """True unless the installed ``package`` is older than ``since``.

    Attributes:
        off: What the user goes without. None if this library makes up for the lack.
    """

    package: str
    since: str
    off: str | None = None

    def __bool__(self) -> bool:
        version = versions.installed(self.package)
        return version is None or Version(version).release[:2] >= Version(self.since).release

    @property
    def lack(self) -> str:
        return f"{self.off} ({self.package} {versions.installed(self.package)}; needs {self.since})"

    @property
    def remedy(self) -> str:
        return f'pip install "{self.package}>={self.since}"'


CONTROLLER_HOOK_ERRORS = Capability("ray", "2.56")
"""An error in the controller's first or last hook fails the run in order, and does not crash the controller."""

PREEMPTION_NOTICES = Capability("ray", "2.58", off="saving on a preemption notice")

NUMBERED_BARRIERS = Capability("ray", "2.60")

ROW_ID_CHECKPOINTS = Capability("ray", "2.61")
"""Ray Data can resume a pass by the ids of its rows."""

STEPS_AFTER_ANY_LAST_BATCH = Capability("transformers", "5.27")
"""The Trainer takes an optimizer step even if it gets fewer batches to accumulate than it asked for."""

TIES_EQUAL_WEIGHTS = Capability("transformers", "5.4")
"""``from_pretrained`` ties weights of which the file holds two copies. Releases before 5.0 do so too."""


def missing() -> list[Capability]:
    """Return those whose lack turns something off."""
    return [each for each in globals().values() if isinstance(each, Capability) and each.off and not each]


def summary() -> str | None:
    """Return the line that a run starts with, if anything is off."""
    lacks = "; ".join(capability.lack for capability in missing())
    return f"ray-resilience: off with the installed versions: {lacks}. Everything else is on." if lacks else None
