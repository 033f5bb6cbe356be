"""Real jobs under Lightning, Fabric, Accelerate and `Trainer`. Torch's loader is the oracle."""

import io

import pytest
from PIL import Image
from support import flat, indexed, listed, run_job, steps

from phdfs.torch import DataLoader

pytestmark = pytest.mark.timeout(900)

IMAGES, BATCH_SIZE, SAVE_AT, EPOCHS = 60, 5, 8, 3
FRAMEWORKS = ["torch", "lightning", "fabric", "accelerate", "trainer"]


@pytest.fixture(scope="module")
def trained(store, tmp_path_factory):
    def png(shade):
        Image.new("L", (2, 2), shade).save(file := io.BytesIO(), "PNG")
        return file.getvalue()

    root = store({f"{number % 3}/{number}.png": png(number) for number in range(IMAGES)})
    settings = dict(root=root, batch_size=BATCH_SIZE, save_at=SAVE_AT, compare=True)
    return run_job("training.py", settings, tmp_path_factory.mktemp("training"))


@pytest.mark.parametrize("script", [*FRAMEWORKS, "accelerate, skipping", "trainer, unprepared"])
def test_a_job_killed_in_mid_epoch_resumes_with_the_same_samples_rates_and_losses(trained, script):
    for whole, killed, resumed in zip(
        *map(trained[script].get, ["whole", "killed", "resumed"]), strict=True
    ):
        assert len(whole) == EPOCHS * IMAGES // BATCH_SIZE // 2
        assert killed == whole[: SAVE_AT + 2]
        assert resumed == whole[SAVE_AT:]


@pytest.mark.parametrize("script", FRAMEWORKS)
@pytest.mark.parametrize(
    ("ours", "torchs"), [("ours on 1", "torch's on 1"), ("whole", "torch's on 2")]
)
def test_a_script_has_the_rates_and_epochs_that_it_has_with_torchs_loader(
    trained, script, ours, torchs
):
    ours, torchs = trained[script][ours], trained[script][torchs]
    for own, expected in zip(ours, torchs, strict=True):
        assert [step["rate"] for step in own] == [step["rate"] for step in expected]
    order = flat(steps([[step["index"] for step in own] for own in ours]))
    epochs = [order[start : start + IMAGES] for start in range(0, len(order), IMAGES)]
    assert list(map(sorted, epochs)) == [list(range(IMAGES))] * EPOCHS
    assert len(set(map(tuple, epochs))) == EPOCHS


@pytest.fixture(scope="module")
def seen(hundred, tmp_path_factory):
    return run_job("frameworks.py", hundred, tmp_path_factory.mktemp("frameworks"))


def two_epochs(path, seed):
    loader = DataLoader(indexed(path), 20, True, seed=seed)
    return steps([listed(loader) + listed(loader)])


@pytest.mark.parametrize("name", ["after a look", "fabric", "accelerate"])
def test_a_framework_trains_on_the_loaders_own_steps_after_a_look(seen, hundred, name):
    assert steps(seen[name]) == two_epochs(hundred, 4)


def test_a_loader_is_whole_until_its_framework_has_set_it_up(seen):
    assert seen["before the group"] == [[10, 10]] * 2
    assert seen["lengths"] == [[10, 10, 5]] * 2
    assert seen["estimate"] == [10, 10]
    assert seen["unprepared"] == seen["on one device"] == [[list(range(25))]] * 2


@pytest.mark.parametrize("name", ["own", "split", "wrapped", "weighted"])
def test_no_framework_splits_twice(seen, name):
    assert sorted(flat(steps(seen[name])[:5])) == list(range(100))


@pytest.mark.parametrize(
    ("whole", "resumed", "step"),
    [
        *[("lightning", name, step) for name in ("lightning", "estimating") for step in (3, 5, 7)],
        *[("cycled", "cycled", step) for step in (3, 4, 5, 8)],
        *[(name, name, 7) for name in ("accelerate", "weighted", "fabric's sampler")],
    ],
)
def test_a_frameworks_checkpoint_resumes_the_loader(seen, whole, resumed, step):
    assert steps(seen[f"{resumed} from {step}"]) == steps(seen[whole])[step:]


def test_lightning_keeps_a_drawn_seed_from_one_epoch_to_the_next(seen, hundred):
    assert steps(seen["by epochs"]) == two_epochs(hundred, seen["by epochs, seed"][0])


def test_lightning_reshuffles_short_epochs_and_shuffles_every_training_loader(seen):
    assert len(set(flat(steps(seen["limited"])))) > 40
    for name in ("unshuffled, ours", "unshuffled, torch's"):
        first = flat(steps(seen[name])[:5])
        assert first != sorted(first) == list(range(100))


def test_metrics_and_predictions_count_each_sample_once(seen):
    for name in ("validated by 1", "validated by 4", "predicted"):
        assert sorted(flat(flat(seen[name]))) == list(range(25))
    assert seen["mean by 1"] == seen["mean by 4"] == pytest.approx([12, 12])


def test_accelerate_gathers_an_unshuffled_loader_in_order(seen):
    assert flat(seen["gathered"][0]) == list(range(25))
    assert flat(flat(zip(*seen["uneven"], strict=True))) == list(range(23))
    assert seen["total batch size"] == [8, 8]


def test_accelerate_resumes_training_that_was_left_but_no_evaluation(seen):
    assert flat(seen["after look"][0]) == flat(seen["after short"][0]) == list(range(25))
    assert len(seen["after broken"][0]) == 3


def test_a_loader_that_lightning_cycles_has_a_new_order_each_time(seen):
    assert len(set(map(tuple, steps(seen["cycled"])))) == 10


@pytest.mark.parametrize("name", ["lightning peers", "fabric peers", "accelerate peers"])
def test_tensor_parallel_peers_get_the_same_batches(seen, name):
    first, second = seen[name]
    assert first == second
    assert sorted(flat(first)) == sorted([*range(100)] * 2)


def test_accelerate_knows_the_last_batch_and_can_split_batches(seen):
    assert seen["synced"][0] == [False, False, False, True, True] * 2
    assert steps(seen["halved, ours"]) == steps(seen["halved, torch's"])
