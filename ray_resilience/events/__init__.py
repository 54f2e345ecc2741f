"""The event log of a run: what happened when. ``docs/report.md`` describes the format.

Any process notes events through ``sink``. ``controller/`` writes them and ``cli/`` reads them, in the layout of
``files``. It may import ``storage``, and no feature.
"""

from ray_resilience.events.controller.writer import TOPIC, Writer
from ray_resilience.events.sink import note, send_to, timed

__all__ = ["TOPIC", "Writer", "note", "send_to", "timed"]
