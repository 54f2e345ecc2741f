"""A long wait is one incident, whatever a single set of readings says."""

import time

import pytest

from ray_resilience import events
from ray_resilience.errors import name_ranks
from ray_resilience.hangs.controller.stalls import Stalls
from ray_resilience.hangs.controller.verdict import Finding, Verdict
from ray_resilience.hangs.reading import Reading

LATE = Reading("silent", still_s=5)


@pytest.fixture
def incidents_of(monkeypatch):
    """Takes each poll's culprits, and for how long rank 2 has waited or else its reading."""
    noted = []
    monkeypatch.setattr(events, "note", lambda _, culprits, seconds, **rest: noted.append((culprits, seconds)))

    def follow(*polls):
        stalls = Stalls(name_ranks)
        for culprits, waited in polls:
            readings = [Reading(), Reading(), waited if isinstance(waited, Reading) else Reading(still_s=waited)]
            found = Verdict("slow", False, culprits, (2,), readings[2].still_s)
            stalls.follow(Finding(found, readings, time.monotonic()) if culprits else None, readings)
        stalls.close()
        return noted

    return follow


def test_a_short_wait_is_no_incident(incidents_of, logged):
    assert incidents_of(((0,), 58), ((0,), 59), ((), 0)) == logged == []


def test_readings_taken_as_the_wait_ends_do_not_shift_the_blame(incidents_of):
    assert incidents_of(((0,), 60), ((0,), 61), ((0, 1), 62), ((), 0)) == [((0,), 61)]


def test_a_lasting_change_does(incidents_of):
    assert incidents_of(((0, 1), 60), ((1,), 61), ((1,), 62), ((), 0)) == [((1,), 62)]


def test_a_late_answer_does_not_split_a_stall(incidents_of):
    assert incidents_of(((0,), 60), ((), LATE), ((0,), 63), ((0,), 64), ((), 0)) == [((0,), 64)]


def test_two_stalls_in_one_place_are_two_incidents_and_one_warning(incidents_of, logged):
    assert incidents_of(((0,), 70), ((0,), 3), ((0,), 60)) == [((0,), 70), ((0,), 60)]
    assert len(logged) == 1
