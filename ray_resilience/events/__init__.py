"""The event log of a run: what happened when. ``docs/report.md`` describes the format.

Any process notes events through ``sink``. ``controller/`` writes them and ``cli/`` reads them, in the layout of
``files``. It may import ``attempt`` and ``storage``, and no feature.
"""

from ray_resilience.events.sink import TOPIC, note, send_to, timed

__all__ = ["TOPIC", "note", "send_to", "timed"]
