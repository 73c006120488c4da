"""Lightning and Accelerate, resumed from every step, on one rank and on two."""

import copy
import gc
import itertools
import pickle

import pytest
import torch
from support import run_script, slow
from torch.utils import data

import torchdata_ext
from integrations import resumes, trainings
from integrations.resumes import MOMENTS, WAYS, Rows, accelerate_differences, lightning_differences
from torchdata_ext import DataLoader
from torchdata_ext._state import checkpoint

lightning = pytest.importorskip("lightning.pytorch")
accelerate = pytest.importorskip("accelerate")

pytestmark = pytest.mark.filterwarnings("ignore:::lightning", "ignore:(?s).*on_error")

IN_STEP, *BETWEEN_STEPS = MOMENTS
QUICK = [("streams", WAYS[0]), ("streams with states", WAYS[1]), ("mixed", WAYS[2])]
QUICK += [("one generator", WAYS[0]), ("global generator", WAYS[0])]
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}


def case(*values, is_quick):
    return pytest.param(*values, marks=[] if is_quick else [pytest.mark.slow])


# ---- Lightning


@pytest.mark.parametrize(
    ("name", "way"),
    [case(*pair, is_quick=pair in QUICK) for pair in itertools.product(resumes.LOADERS, WAYS)],
)
def test_lightning_resumes_from_every_step(tmp_path, name, way):
    steps, differences = lightning_differences(name, way, tmp_path)
    if (name, way) == ("global generator, mixed", WAYS[0]):  # a pass that reading ahead has begun draws anew
        for moment in [moment for moment in differences if moment.startswith(IN_STEP)]:
            rest, _ = differences.pop(moment)
            rows = [row for first, *_ in rest[len(rest) % 2 :] for row in first]
            assert len(rest) == steps - int(moment.split("-")[1]) and rows
            assert all(sorted(rows[start : start + 4]) == [0, 1, 2, 3] for start in range(0, len(rows), 4))
    assert steps >= 2 and differences == {}


@pytest.mark.parametrize("name", ["2 and 5", slow("streams")])
@pytest.mark.parametrize(
    "arguments",
    [
        {"counts_steps": True, "max_epochs": -1, "max_steps": 7},
        slow({"counts_steps": True}),
        slow({"max_epochs": -1, "max_steps": 12}),
        slow({"val_check_interval": 2}),
        slow({"accumulate_grad_batches": 2}),
    ],
    ids=str,
)
def test_lightning_resumes_with_its_other_arguments(tmp_path, name, arguments):
    steps, differences = lightning_differences(name, WAYS[0], tmp_path, BETWEEN_STEPS, **arguments)
    assert steps >= 7 and differences == {}


def test_loaders_of_9_and_3_batches_take_all_remaining_steps(tmp_path):
    whole, _ = resumes.fit("9 and 3", WAYS[0], tmp_path, moments=["on_train_batch_end"])
    for step in (3, 12):
        rest, _ = resumes.fit("9 and 3", WAYS[0], tmp_path, tmp_path / f"on_train_batch_end-{step}.ckpt")
        assert len(rest) == 18 - step and rest == whole[step:]


def test_loaders_do_not_shuffle_alike_after_a_checkpoint_without_the_global_generators(tmp_path, monkeypatch):
    monkeypatch.setitem(resumes.LOADERS, "pair", lambda: [DataLoader(Rows(16), 16, True) for _ in range(2)])
    resumes.fit("pair", WAYS[0], tmp_path, moments=["on_train_epoch_end"])
    saved = torch.load(path := tmp_path / "on_train_epoch_end-1.ckpt", weights_only=True)
    states = saved["loops"]["fit_loop"]["state_dict"]["combined_loader"]
    states[:] = [checkpoint.with_fields(state, global_generators=None) for state in states]
    torch.save(saved, path)
    [(first, second)], _ = resumes.fit("pair", WAYS[0], tmp_path, path)
    assert first != second and sorted(first) == sorted(second) == list(range(16))


def test_samples_that_draw_in_the_training_process_go_on_as_in_the_unbroken_fit(tmp_path, monkeypatch):
    monkeypatch.setitem(resumes.LOADERS, "drawing", lambda: [DataLoader(Rows(6, draws=True), 2, True)])
    assert lightning_differences("drawing", WAYS[0], tmp_path, BETWEEN_STEPS) == (6, {})


def test_a_validation_that_lightning_skips_changes_only_the_order_of_later_epochs(tmp_path):
    arguments = {"validation": DataLoader(Rows(2), 2), "max_epochs": 3}
    whole, saved = resumes.fit("global generator", WAYS[0], tmp_path, moments=BETWEEN_STEPS, **arguments)
    for path in (path for path, step in saved.items() if step in (2, 3)):
        rest, _ = resumes.fit("global generator", WAYS[0], tmp_path, path, **arguments)
        assert path.stem == "on_train_batch_end-3" or rest == whole[saved[path] :]
        assert sorted(row for _, rows in rest[-6:] for row in rows) == sorted([*range(6)] * 2)


@pytest.mark.parametrize("workers", [2, slow(3)])
def test_persistent_workers_that_are_left_early_draw_as_in_the_unbroken_fit(tmp_path, monkeypatch, workers):
    arguments = {"num_workers": workers, "persistent_workers": True}
    monkeypatch.setitem(resumes.LOADERS, "left", lambda: [resumes.indexed(4, **arguments)])
    short = {"limit_train_batches": 1, "max_epochs": 3}
    assert lightning_differences("left", WAYS[0], tmp_path, ["on_train_epoch_end"], **short) == (3, {})


def test_each_loader_begins_a_whole_pass_after_an_epoch_that_lightning_closed_early(tmp_path):
    resumes.fit("2 and 5", WAYS[1], tmp_path, moments=["on_train_epoch_end"], max_steps=1)
    rest, _ = resumes.fit("2 and 5", WAYS[1], tmp_path, tmp_path / "on_train_epoch_end-1.ckpt")
    assert [sorted(row for step in rest for row in step[n] or ()) for n in (0, 1)] == [
        [*range(4)],
        [*range(10)],
    ]


def test_one_loader_that_is_given_twice_is_refused_in_mid_epoch(tmp_path, monkeypatch):
    monkeypatch.setitem(resumes.LOADERS, "twice", lambda: [resumes.indexed(2)] * 2)
    resumes.fit("twice", WAYS[0], tmp_path, moments=["on_train_batch_end"])
    with pytest.raises(ValueError, match="one loader twice"):
        resumes.fit("twice", WAYS[0], tmp_path, tmp_path / "on_train_batch_end-1.ckpt")


class Copying(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.steps = torch.nn.Parameter(torch.zeros(())), []

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

    def training_step(self, batch):
        twins = pickle.loads(pickle.dumps(self.trainer)), copy.deepcopy(self.trainer)
        self.steps.append([twin.global_step for twin in twins])
        return self.weight.square()


@pytest.mark.parametrize(
    "make",
    [
        lambda: data.DataLoader(Rows(4), 2, num_workers=1),
        lambda: DataLoader(Rows(4), 2),
        lambda: DataLoader(Rows(4), 2, num_workers=1, persistent_workers=True),
        lambda: resumes.graph(2),
        lambda: resumes.graph(2, sized=False),
    ],
    ids=["torch's", "ours", "persistent", "DataLoader2", "DataLoader2 without a length"],
)
def test_a_trainer_can_be_pickled_and_copied_during_a_fit(make):
    model = Copying()
    with torchdata_ext.install():
        lightning.Trainer(max_epochs=1, enable_checkpointing=False, **QUIET).fit(model, make())
    assert model.steps == [[0, 0], [1, 1]]
    del model
    gc.collect()


class Module(lightning.LightningDataModule):
    def collate(self, rows):
        return torch.tensor(rows)

    def train_dataloader(self):
        return data.DataLoader(Rows(4), 2)

    def val_dataloader(self):
        return data.DataLoader(
            Rows(2), 2, num_workers=1, collate_fn=self.collate, multiprocessing_context="spawn"
        )


class Validating(Copying):
    def validation_step(self, batch):
        self.steps.append(batch.tolist())


@pytest.mark.slow
def test_spawned_validation_workers_get_a_data_modules_method_and_with_it_the_trainer():
    model = Validating()
    with torchdata_ext.install():
        trainer = lightning.Trainer(max_epochs=1, enable_checkpointing=False, num_sanity_val_steps=0, **QUIET)
        trainer.fit(model, Module())
    assert model.steps == [[0, 0], [1, 1], [0, 1]]
    del model, trainer
    gc.collect()


# ---- Accelerate


@pytest.fixture(autouse=True)
def no_loader_is_under_way():
    """Accelerate notes those for the whole process, where they keep any other from being pickled."""
    accelerate.state.GradientState._reset_state()
    yield
    accelerate.state.GradientState._reset_state()


@pytest.mark.parametrize("stateful", [True, slow(False)])
@pytest.mark.parametrize(
    "name", [case(name, is_quick=name in ("global generator", "out of order")) for name in resumes.PREPARED]
)
def test_accelerate_resumes_from_every_step(tmp_path, name, stateful):
    steps, differences = accelerate_differences(name, stateful, tmp_path)
    assert steps >= 4 and differences == {}


def test_distributed_is_refused_by_prepare_also_under_install():
    accelerator, options = accelerate.Accelerator(cpu=True), {"num_shards": 2, "distributed": True}
    with pytest.raises(ValueError, match=r"distributed=True conflicts with accelerator\.prepare"):
        accelerator.prepare(DataLoader(resumes.Stream(4), 2, **options))
    with (
        torchdata_ext.install(mode="auto", **options),
        pytest.raises(ValueError, match="distributed=True conflicts"),
    ):
        list(accelerator.prepare(data.DataLoader(resumes.Stream(4), 2)))


def test_an_accelerator_with_a_prepared_loader_can_be_pickled(tmp_path):
    configuration = accelerate.DataLoaderConfiguration(use_stateful_dataloader=True)
    accelerator = accelerate.Accelerator(cpu=True, dataloader_config=configuration)
    loader = accelerator.prepare(DataLoader(range(4), 2))
    twin, twin_loader = pickle.loads(pickle.dumps((accelerator, loader)))
    next(iter(twin_loader))
    twin.save_state(tmp_path)
    accelerator.load_state(tmp_path)
    assert [batch.tolist() for batch in loader] == [[2, 3]]


def test_only_a_prepared_loader_patches_accelerate_also_after_a_pickle(tmp_path):
    prepared = accelerate.Accelerator(cpu=True).prepare(DataLoader(range(6), 2))
    (tmp_path / "prepared").write_bytes(pickle.dumps(prepared))
    script = """
        import pickle
        from accelerate import data_loader
        from torchdata_ext import DataLoader

        def methods():
            return [dict(vars(cls)) for cls in vars(data_loader).values() if isinstance(cls, type)]

        before, loader = methods(), DataLoader(range(4), 2)
        print(loader.multiprocessing_context, len(list(loader)), methods() == before)
        with open("prepared", "rb") as file:
            prepared = pickle.load(file)
        next(iter(prepared))
        print(prepared.state_dict()["position"]["batches"])
    """
    assert run_script(tmp_path, script) == "None 2 True\n1\n"


# ---- two ranks

ON_RANKS = """
    import datetime, gc, logging
    import lightning.pytorch, torch
    from integrations import trainings
    from integrations.test_resumed_trainers import on_each_rank

    for name in ("lightning", "lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    torch.distributed.init_process_group("gloo", timeout=datetime.timedelta(hours=3))
    gc.freeze()
    trainings.save_for_this_rank(on_each_rank({everything}))
"""


def steps_with_a_bad_sample():
    """Each step is a collective, as under DDP."""
    rows = Rows(16, bad=[5])
    loader = DataLoader(rows, 1, sampler=data.DistributedSampler(rows), on_error="skip")
    seen = []
    for batch in loader:
        torch.distributed.all_reduce(torch.zeros(1))
        seen.append(int(batch))
    return seen


def timeouts_of_our_groups():
    new_group, hours = torch.distributed.new_group, []

    def noting(**arguments):
        group = new_group(**arguments)
        hours.append(group._get_backend(torch.device("cpu")).options._timeout.total_seconds() / 3600)
        return group

    with pytest.MonkeyPatch.context() as patch, resumes.graph(2) as graph:
        patch.setattr(torch.distributed, "new_group", noting)
        list(graph), list(DataLoader(resumes.Stream(4), 2, num_shards=2, distributed=True))
    return hours


def on_each_rank(everything):
    fits = [("bad samples", WAYS[0])]
    trains = [("dispatched with a rest", True), ("bad samples", True), ("workers", False)]
    if everything:
        fits = itertools.product(resumes.LOADERS, WAYS)
        trains = itertools.product(resumes.PREPARED, [True, False])
    moments = BETWEEN_STEPS if everything else ["on_train_batch_end"]
    runs = {f"fit {pair}": lightning_differences(*pair, f"fit {pair}", moments) for pair in fits}
    runs |= {f"train {pair}": accelerate_differences(*pair, f"train {pair}") for pair in trains}
    runs["saved by the first"] = accelerate_differences("indexed", True, "first", saving_ranks=[0])
    return {"runs": runs, "skipping": steps_with_a_bad_sample(), "hours": timeouts_of_our_groups()}


@pytest.mark.timeout(450)
@pytest.mark.parametrize("everything", [False, slow(True)])
def test_two_ranks(tmp_path, everything):
    trainings.on_two_ranks(tmp_path, ON_RANKS.format(everything=everything))
    first, second = trainings.saved_by_ranks(tmp_path)
    for name, (steps, differences) in first["runs"].items():
        assert steps >= 2 and differences == {} and second["runs"][name] == [steps, {}], name
    assert len(first["skipping"]) == len(second["skipping"]) == 8
    assert {*first["skipping"], *second["skipping"]} == set(range(16)) - {5}
    assert first["hours"] == second["hours"] == [3, 3]
