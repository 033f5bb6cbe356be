"""The language model's example in short, with its own loop and under `Trainer`."""

import subprocess
import sys
from collections import Counter

import pytest
from support import JOBS, flat, run_job

pytestmark = pytest.mark.timeout(900)


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    script = JOBS.parents[1] / "examples" / "language_model_data.py"
    subprocess.run([sys.executable, script, "/text"], check=True)
    settings = dict(dataset="/text", steps=16, save_every=5, kill_after=12)
    return run_job("mixes.py", settings, tmp_path_factory.mktemp("mixes"))


@pytest.mark.parametrize("script", ["example", "trainer"])
def test_a_job_killed_on_two_ranks_goes_on_with_the_same_samples_on_one(seen, script):
    whole, killed, resumed = map(seen[script].get, ["whole", "killed", "resumed"])
    assert [len(step["samples"]) for step in whole] == [32] * 16
    for own, expected in zip(killed + resumed, whole[:12] + whole[10:], strict=True):
        assert own == expected | {"loss": pytest.approx(expected["loss"], rel=1e-3)}


def test_the_model_learns_and_the_weights_change_at_their_step(seen):
    whole = seen["example"]["whole"]
    assert whole[-1]["loss"] < 0.8 * whole[0]["loss"]
    for half, shares in (whole[:8], [0.6, 0.3, 0.1]), (whole[8:], [0.125, 0.75, 0.125]):
        counts = Counter(flat(step["sources"] for step in half))
        found = [counts[name] for name in ("code", "manual", "licences")]
        assert found == pytest.approx([256 * share for share in shares], abs=2)
