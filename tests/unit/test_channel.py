"""The channel's rounds, with threads for ranks and direct calls in place of Ray's actors."""

import time
from types import SimpleNamespace

import pytest

from ray_resilience.channel import Switchboard, wire
from ray_resilience.errors import AgreementError, CheckpointError
from testbed.cluster import wait_until


@pytest.fixture
def board():
    replies = {}

    def handle(rank):
        return SimpleNamespace(
            who=f"rank {rank} on h{rank}", submit=lambda _, ticket, outcome: replies.update({rank: outcome})
        )

    board = Switchboard(1, [handle(rank) for rank in range(3)], timeout_s=0.2)
    board.replies = replies
    yield board
    board.close()


def vote(rank, outcome, attempt=1):
    wire.receive_message(None, wire.Message(attempt, rank, "agree", wire.GATHER, ("the vote", 0), outcome))


def test_all_ranks_get_all_values_in_rank_order_and_an_old_attempt_does_not_count(board):
    vote(1, wire.Outcome("stale"), attempt=0)
    for rank in (2, 0, 1):
        vote(rank, wire.Outcome(rank * 10))
    wait_until(lambda: len(board.replies) == 3)
    assert [outcome.unwrap() for outcome in board.replies.values()] == [[0, 10, 20]] * 3


def test_one_ranks_error_reaches_those_before_and_after_it(board):
    vote(0, wire.Outcome())
    vote(1, wire.Outcome(error=CheckpointError("rank 1's")))
    assert board.replies.keys() == {0, 1}
    vote(2, wire.Outcome())
    assert {str(outcome.error) for outcome in board.replies.values()} == {"rank 1's"}


def test_a_late_rank_is_named_at_the_deadline(board):
    vote(0, wire.Outcome())
    vote(1, wire.Outcome())
    time.sleep(0.25)
    board.expire()
    with pytest.raises(AgreementError, match=r"the vote, but rank 2 on h2 did not get there within timeout_s=0\.2"):
        board.replies[0].unwrap()


def test_a_rank_that_has_returned_is_not_waited_for(board):
    vote(0, wire.Outcome())
    board.handlers[wire.RETURNED](2, None)
    assert "rank 2 on h2 left the training function" in str(board.replies[0].error)
