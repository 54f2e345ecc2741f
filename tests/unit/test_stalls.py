"""A long wait is one incident, whatever a single set of statuses says."""

import time

import pytest

from ray_resilience import events
from ray_resilience.errors import name_ranks
from ray_resilience.hangs.controller.diagnosis import Diagnosis, Finding
from ray_resilience.hangs.controller.stalls import StallTracker
from ray_resilience.hangs.status import RankStatus

LATE = RankStatus("silent", still_s=5)


@pytest.fixture
def incidents_of(monkeypatch):
    """Takes each poll's culprits, and for how long rank 2 has waited or else its status."""
    noted = []
    monkeypatch.setattr(events, "note", lambda _, culprits, seconds, **rest: noted.append((culprits, seconds)))

    def follow(*polls):
        stalls = StallTracker(name_ranks)
        for culprits, waited in polls:
            statuses = [
                RankStatus(),
                RankStatus(),
                waited if isinstance(waited, RankStatus) else RankStatus(still_s=waited),
            ]
            found = Diagnosis("slow", False, culprits, (2,), statuses[2].still_s)
            stalls.follow(Finding(found, statuses, time.monotonic()) if culprits else None, statuses)
        stalls.close()
        return noted

    return follow


def test_a_short_wait_is_no_incident(incidents_of, logged):
    assert incidents_of(((0,), 58), ((0,), 59), ((), 0)) == logged == []


def test_statuses_taken_as_the_wait_ends_do_not_shift_the_blame(incidents_of):
    assert incidents_of(((0,), 60), ((0,), 61), ((0, 1), 62), ((), 0)) == [((0,), 61)]


def test_a_lasting_change_does(incidents_of):
    assert incidents_of(((0, 1), 60), ((1,), 61), ((1,), 62), ((), 0)) == [((1,), 62)]


def test_a_late_answer_does_not_split_a_stall(incidents_of):
    assert incidents_of(((0,), 60), ((), LATE), ((0,), 63), ((0,), 64), ((), 0)) == [((0,), 64)]


def test_two_stalls_in_one_place_are_two_incidents_and_one_warning(incidents_of, logged):
    assert incidents_of(((0,), 70), ((0,), 3), ((0,), 60)) == [((0,), 70), ((0,), 60)]
    assert len(logged) == 1
