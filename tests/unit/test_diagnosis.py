import dataclasses
import itertools
import pickle

from hypothesis import given, settings, strategies as st

from ray_resilience._compat.torch.collectives import compact
from ray_resilience.errors import name_ranks
from ray_resilience.hangs import stacks
from ray_resilience.hangs.controller import diagnosis, message
from ray_resilience.hangs.status import Frame, RankStatus, Wait

STILL = {"still_s": 30.0, "still_polls": 20}
GROUPS = {"world": range(4), "left": (0, 1), "right": (2, 3), "odd": (1, 3)}


def waiting(group, number, members, entered=None, certain=True, **more):
    wait = Wait(group, number, members, "all_reduce", certain)
    return RankStatus(entered={group: number, **(entered or {})}, waits=[wait], **{**STILL, **more})


def simulate(programs, slow=None):
    """Run lists of blocking collectives as far as they get. ``slow`` is (rank, place) of a rank that pauses there."""
    places, entered = [0] * 4, [dict.fromkeys(GROUPS, 0) for _ in programs]
    inside = [False] * 4
    for _ in range(sum(map(len, programs)) * 2 + 1):
        for rank, program in enumerate(programs):
            if places[rank] < len(program) and (rank, places[rank]) != slow:
                group = program[places[rank]]
                entered[rank][group] += not inside[rank]
                inside[rank] = any(entered[member][group] < entered[rank][group] for member in GROUPS[group])
                places[rank] += not inside[rank]
    statuses = []
    for rank, program in enumerate(programs):
        if inside[rank]:
            group = program[places[rank]]
            statuses.append(waiting(group, entered[rank][group], GROUPS[group], entered[rank]))
        else:
            statuses.append(
                RankStatus("running" if (rank, places[rank]) == slow else "returned", entered[rank], **STILL)
            )
    return statuses


def programs_of(order):
    return [[group for group in order if rank in GROUPS[group]] for rank in range(4)]


ORDERS = st.lists(st.sampled_from(list(GROUPS)), min_size=1, max_size=10)


@settings(max_examples=300)
@given(ORDERS, st.integers(0, 3), st.integers(0, 9))
def test_a_correct_program_is_never_convicted_and_its_slow_rank_is_named(order, rank, place):
    statuses = simulate(programs_of(order), slow=(rank, place))
    found = diagnosis.diagnose(statuses)
    if any(status.waits for status in statuses):
        assert (found.kind, found.proved, found.culprits) == ("slow", False, (rank,))
    else:
        assert found is None


@settings(max_examples=400)
@given(st.lists(ORDERS, min_size=4, max_size=4), st.integers(0, 3), st.integers(0, 9))
def test_any_program_is_convicted_if_it_is_stuck_and_only_if_it_cannot_finish(orders, rank, place):
    programs = [programs_of(order)[rank] for rank, order in enumerate(orders)]
    at_the_end = simulate(programs)
    is_doomed = any(status.waits for status in at_the_end)
    found = diagnosis.diagnose(at_the_end)
    assert bool(found and found.proved) == is_doomed
    on_the_way = diagnosis.diagnose(simulate(programs, slow=(rank, place)))
    assert is_doomed or not (on_the_way and on_the_way.proved)
    assert all(each.culprits and each.waiters for each in (found, on_the_way) if each)


def test_a_proof_needs_time_certainty_and_every_wait():
    def cycle(**changes):
        return [waiting("a", 1, (0, 1)), waiting("b", 1, (0, 1), **changes), RankStatus()]

    assert (diagnosis.diagnose(cycle()).proved, diagnosis.diagnose(cycle()).culprits) == (True, (1,))
    for doubt in ({"still_s": 3}, {"still_polls": 1}, {"certain": False}):
        found = diagnosis.diagnose(cycle(**doubt))
        assert (found.kind, found.proved) == ("cycle", False)
    statuses = cycle()
    statuses[1] = dataclasses.replace(
        statuses[1], waits=[*statuses[1].waits, Wait("c", 1, (1, 2), "broadcast")], entered={"b": 1, "c": 1}
    )
    assert not diagnosis.diagnose(statuses).proved, "rank 1 may be waiting for rank 2, which is at work"


def test_with_nccl_only_a_returned_rank_is_proof():
    found = diagnosis.diagnose(
        [waiting("nccl 0", 5, (0, 1), certain=False), RankStatus("returned", {"nccl 0": 4}, **STILL)]
    )
    assert (found.kind, found.proved, found.culprits) == ("returned", True, (1,))


def test_a_receive_proves_nothing_unless_the_sender_has_returned():
    def receiving(peer):
        return RankStatus(waits=[Wait(f"transfer with {peer}", None, [peer], "recv", certain=False)], **STILL)

    assert not diagnosis.diagnose([receiving(1), receiving(0)]).proved
    assert diagnosis.diagnose([receiving(1), RankStatus("returned", **STILL)]).proved


def test_operations_that_all_have_entered():
    def inside(operation):
        return RankStatus(entered={"a": 1}, waits=[Wait("a", 1, range(3), operation, timeout_s=600)], **STILL)

    assert diagnosis.diagnose([waiting("one of our own calls", 1, range(2))] * 2) is None
    found = diagnosis.diagnose([inside("all_reduce")] * 3)
    assert (found.kind, found.proved) == ("unfinished", False)
    assert "has not finished" in message.describe(found, [inside("all_reduce")] * 3, name_ranks)
    found = diagnosis.diagnose([inside("all_gather"), inside("barrier"), inside("barrier")])
    assert (found.kind, found.proved, found.culprits) == ("cycle", True, (0,))
    found = diagnosis.diagnose([inside("all_reduce"), RankStatus(entered={"a": 7}), inside("all_reduce")])
    assert (found.kind, found.culprits) == ("slow", (1,)), "its sends have inflated its count"


def test_a_silent_rank_is_named_even_if_nobody_waits():
    assert diagnosis.diagnose([RankStatus(), RankStatus("silent", still_s=9)]).culprits == (1,)


def test_the_message_stays_short_at_a_thousand_ranks():
    places = itertools.cycle(Frame(__file__, line, "train") for line in range(1, 40))
    statuses = [waiting("a", 2, range(1000), user_frame=next(places)) for _ in range(1000)]
    statuses[617] = RankStatus(entered={"a": 1}, user_frame=Frame(__file__, 1, "load"))
    text = message.describe(diagnosis.diagnose(statuses), statuses, name_ranks)
    assert text.startswith("Stall: rank 617 has kept ranks 0-616, 618-999 waiting for 30 s.")
    assert "test_diagnosis.py:1 in load: import dataclasses" in text
    assert len(text.splitlines()) < 15 and len(text) < 2000


def test_the_users_line_is_found_among_libraries():
    torch, helper = (Frame(f"/env/lib/site-packages/{name}/x.py", 1, "f") for name in ("torch", "helper"))
    standard, script = Frame(dataclasses.__file__, 1, "f"), Frame("/work/train.py", 9, "train")
    assert stacks.users_frame([torch, standard, helper, script]) == script
    assert stacks.users_frame([torch, helper, torch, standard]) == helper


@given(st.integers(1, 200).flatmap(lambda count: st.permutations(range(300)).map(lambda ranks: ranks[:count])))
def test_a_groups_ranks_arrive_in_their_order(ranks):
    members = pickle.loads(pickle.dumps(compact(ranks)))
    assert list(members) == ranks and len(members) == len(ranks) and members[-1] == ranks[-1]


def test_a_group_over_two_dimensions_of_a_mesh_is_small_to_send_and_can_be_diagnosed():
    members = compact([rank for rank in range(10_000) if rank % 8 < 4])
    statuses = [waiting("a", 2, members) if rank % 8 < 4 else RankStatus() for rank in range(10_000)]
    statuses[9001] = RankStatus(entered={"a": 1})
    assert diagnosis.diagnose(statuses).culprits == (9001,)
    assert len(pickle.dumps(members)) < 300
