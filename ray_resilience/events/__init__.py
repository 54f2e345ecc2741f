"""The record of a run: what happened when. ``docs/report.md`` describes the format."""

from ray_resilience.events.sink import note, send_to, timed
from ray_resilience.events.writer import TOPIC, Writer

__all__ = ["TOPIC", "Writer", "note", "send_to", "timed"]
