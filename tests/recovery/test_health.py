"""What `RestartClient` checks for every framework's adapter."""

import pytest
import torch

from tests.rig.story import JOBS


@pytest.mark.parametrize(("fault", "warnings"), [("one NaN", 1), ("rounding", 0), ("rounded momentum", 0)])
def test_a_replica_is_repaired_from_a_finite_one(stage, fault, warnings):
    result = stage.run(JOBS / "unhealthy.py", nodes="ab", min_workers=2, args=(fault,))
    assert result.state == "succeeded"
    torch.manual_seed(0)
    [one, other] = [row["final"] for row in stage.trace.rows("final")]
    assert one == other
    torch.testing.assert_close(torch.tensor(one), torch.nn.Linear(2, 1).weight + 6)
    assert stage.said("warning").count("At step 4 the model on rank 0 was replaced with rank 1's") == warnings


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("all NaN", "not finite after step 4: model.weight holds NaN. The last good checkpoint is at step 3."),
        ("apart", "At step 1 the model on rank 1 differs from rank 0's"),
        ("own momentum", "At step 1 the optimizer's state on rank 1 differs from rank 0's"),
        ("missing momentum", "At step 1 the optimizer's state on rank 1 differs from rank 0's"),
    ],
)
def test_with_no_sound_replica_the_job_fails_at_once(stage, fault, reason):
    result = stage.run(JOBS / "unhealthy.py", nodes="ab", min_workers=2, args=(fault,))
    assert (result.state, result.failures) == ("failed", 0)
    assert reason in result.reason
