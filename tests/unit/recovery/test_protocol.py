"""A rank's decisions, one case each. tests/simulation runs them through random faults."""

import pytest

from elastic_agent.protocol.errors import PeerLost
from elastic_agent.recovery.protocol import (
    NO_STATE,
    Admit,
    Boundary,
    BoundaryReport,
    CatchUp,
    LoadCheckpoint,
    Overlap,
    Participant,
    RankPosition,
    Reinstate,
    StateKind,
    decide_boundary,
    is_beyond_repair,
    plan_regroup,
)

NEWCOMER = RankPosition(NO_STATE, NO_STATE, True, 0)


def holder(commits, admitting=False, step=0):
    return RankPosition(commits, NO_STATE, admitting, step)


@pytest.mark.parametrize(
    ("positions", "kind", "plan"),
    [
        ([NEWCOMER, NEWCOMER], "REPLICATED", LoadCheckpoint([0])),
        ([NEWCOMER, NEWCOMER._replace(discarded=7)], "REPLICATED", Reinstate(1)),
        ([holder(7, True), NEWCOMER, holder(7, True)], "REPLICATED", Admit([0, 2], 7)),
        ([holder(7, True), NEWCOMER, holder(7)], "REPLICATED", CatchUp([0, 2], 0, 7)),
        ([holder(6, True), holder(7, True)], "REPLICATED", CatchUp([0, 1], 1, 7)),
        ([holder(0, True), NEWCOMER], "SHARDED", LoadCheckpoint(range(2))),
        ([holder(0, True), holder(0, True)], "SHARDED", Admit([0, 1], 0)),
        ([holder(2, True, step=4), holder(1, True, step=5), NEWCOMER], "ROLLED_BACK", Admit([1], 2)),
    ],
)
def test_what_a_new_generation_does(positions, kind, plan):
    assert plan_regroup(positions, StateKind[kind]) == plan


@pytest.mark.parametrize(
    ("commits", "admitting", "verdict", "after"),
    [(6, False, "finish", 7), (7, False, "redo", 7), (7, True, "wait", 7), (NO_STATE, True, "wait", NO_STATE)],
)
def test_a_survivor_finishes_what_another_has_finished_and_otherwise_redoes_it(commits, admitting, verdict, after):
    rank = Participant(commits)
    assert (rank.catch_up(CatchUp([0, 1], 0, 7), admitting), rank.commits) == (verdict, after)


def test_a_rank_that_is_further_behind_cannot_go_on():
    with pytest.raises(PeerLost, match="out of date"):
        Participant(5).catch_up(CatchUp([0, 1], 0, 7), admitting=False)


def test_an_order_takes_effect_once_every_rank_has_it_and_a_stop_at_once():
    both = BoundaryReport(generation=3, request=2)
    assert decide_boundary([both, BoundaryReport(stop=True)]) == Boundary(stop=True)
    assert decide_boundary([both, both]) == Boundary(request=2, generation=3)
    assert decide_boundary([both._replace(halt=True)] * 2) == Boundary(request=2, halt=True)


@pytest.mark.parametrize(
    ("fingerprints", "repair"),
    [
        ([1, 2, 1, 2], ()),
        ([1, 3, 1, 2, 1, 2], (0, 1)),
        ([1, -2, 1, 3], (0, 1)),
        ([1, 2, 2, 1], (2, 3)),
        ([1, 2, 3, 0], ()),
    ],
)
def test_a_shard_group_that_differs_is_repaired_as_a_whole(fingerprints, repair):
    assert decide_boundary([BoundaryReport(fingerprint=each) for each in fingerprints], group_size=2).repair == repair


@pytest.mark.parametrize(
    ("not_finite", "group_size", "lost"), [([0, 1, 0, 0], 2, False), ([0, 1, 1, 0], 2, True), ([0, 1, 0, 0], 0, True)]
)
def test_shards_that_are_not_finite_can_be_repaired_only_from_a_whole_group(not_finite, group_size, lost):
    assert is_beyond_repair(not_finite, StateKind.SHARDED, group_size) == lost


def test_a_loss_voids_the_checkpoint_and_a_repair_that_admits_newcomers_voids_everything():
    assert Boundary(request=2, generation=3).after_repair(regrouped=True, over=False) == Boundary(generation=3)
    assert Boundary(repair=(1,), request=2, generation=3).after_repair(regrouped=True, over=False) == Boundary()


def test_a_discarded_replica_that_is_half_overwritten_is_not_reinstated():
    me = Participant(commits=7)
    me.discard()
    assert plan_regroup([me.position(True, 3)], StateKind.REPLICATED) == Reinstate(0)
    me.overwrite()
    assert plan_regroup([me.position(True, 3)], StateKind.REPLICATED) == LoadCheckpoint([0])


@pytest.mark.parametrize(("discarded", "overlap"), [(NO_STATE, Overlap.ONE_MICRO_BATCH), (7, Overlap.NONE)])
def test_a_join_overlaps_a_step_as_far_as_all_holders_allow_and_a_repair_does_not(discarded, overlap):
    holders = [Participant(7).position(True, 3, each) for each in (Overlap.NO_MICRO_BATCH, Overlap.ONE_MICRO_BATCH)]
    other = Participant(discarded=discarded).position(True, 3)
    assert plan_regroup([*holders, other], StateKind.REPLICATED) == Admit([0, 1], 7, overlap)
