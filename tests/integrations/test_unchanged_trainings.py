"""Real trainers give the same numbers under ``install()``, to the last bit."""

import gc

import pytest

from integrations import trainings
from integrations.test_install import WORKERS
from integrations.trainings import Noisy, NoisyStream, compared

pytestmark = [pytest.mark.filterwarnings("ignore:::lightning"), pytest.mark.usefixtures("quick_collections")]


@pytest.fixture
def quick_collections():
    gc.collect()
    gc.freeze()


@WORKERS
def test_hugging_faces_trainer_also_from_its_checkpoint(tmp_path, workers):
    pytest.importorskip("transformers")
    expected, found, served, report = compared(trainings.with_trainer, folder=tmp_path, **workers)
    assert found == expected and len(set(found[0])) == 2 * (6 + 1)
    assert served[0] == ("torch", 2) and sum(epochs for _, epochs in served) == 4
    assert f"{trainings.__file__}:" in report and "through transformers.trainer:" in report
    assert "Tokens of 22 items" in report and "Tokens of 9 items" in report and "stayed" not in report
    resume = {"folder": tmp_path / "resumed", "resume": str(tmp_path / "checkpoint-4")}
    expected, resumed, served, _ = compared(trainings.with_trainer, **resume, **workers)
    assert resumed == expected and resumed[0][:4] == found[0][:4] and len(resumed[0]) == len(found[0])
    assert sum(epochs for _, epochs in served) == 4


@pytest.mark.each_value_once
@WORKERS
@pytest.mark.parametrize("dataset", [Noisy, NoisyStream])
def test_accelerates_prepare(dataset, workers):
    pytest.importorskip("accelerate")
    expected, found, served, report = compared(trainings.with_accelerate, dataset=dataset, **workers)
    assert found == expected and len(set(found[0])) == 17
    assert served == [("torch", 2), ("torch", 1)]
    assert "2 loaders ran" in report and "through" not in report


@WORKERS
def test_lightning_with_validation(workers):
    pytest.importorskip("lightning")
    expected, found, served, report = compared(trainings.with_lightning, **workers)
    assert found == expected and len(found[0]) == 2 + 2 * (6 + 3)
    assert sorted(served) == [("torch", 2), ("torch", 3)]
    assert report.count(f"{trainings.__file__}:") == 2 and "through" not in report


@WORKERS
def test_webdatasets_loader(tmp_path, workers):
    pytest.importorskip("webdataset")
    paths = trainings.write_shards(tmp_path)
    expected, found, served, report = compared(trainings.with_webdataset, paths=paths, **workers)
    assert found == expected and len(set(found[0])) == 12
    assert served == [("torch", 2)] and "through webdataset.compat:" in report


ON_RANKS = {
    "accelerate": (trainings.with_accelerate, {"num_workers": 2}),
    "accelerate, dispatched": (trainings.with_accelerate, {"dataset": NoisyStream, "num_workers": 1}),
    "lightning": (trainings.with_lightning, {"ranks": 2, "num_workers": 2, "persistent_workers": True}),
}


@pytest.mark.slow
@pytest.mark.timeout(450)
def test_accelerate_and_lightning_on_two_ranks(tmp_path):
    pytest.importorskip("accelerate"), pytest.importorskip("lightning")
    script = """
        from integrations.test_unchanged_trainings import ON_RANKS, trainings

        if __name__ == "__main__":
            runs = {name: trainings.compared(fn, **arguments) for name, (fn, arguments) in ON_RANKS.items()}
            trainings.save_for_this_rank(runs)
    """
    trainings.on_two_ranks(tmp_path, script)
    ranks = trainings.saved_by_ranks(tmp_path)
    for name in ON_RANKS:
        for rank, runs in enumerate(ranks):
            expected, found, served, report = runs[name]
            assert found == expected and [mode for mode, _ in served] == ["torch"] * 2
            assert f"on rank {rank}." in report and "stayed" not in report
        (losses, weights), (other_losses, other_weights) = (runs[name][1] for runs in ranks)
        assert losses != other_losses and weights == other_weights
