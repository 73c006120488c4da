"""Real libraries, offline, as their users combine them with a loader."""

import io
import itertools
import tarfile

import numpy as np
import PIL.Image
import pytest
import torch
from mishaps import kill, notices
from support import DieOnce, assert_same, is_gone, seeded
from torch.utils import data
from toys import Samples

from torchdata_ext import DataLoader, from_dataset


def losses(loader, features, batch_of, set_epoch=int):
    """Train a small model with dropout for three epochs."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Dropout(), torch.nn.Linear(features, 2))
    optimizer, found = torch.optim.SGD(model.parameters(), 0.05), []
    for epoch in range(3):
        set_epoch(epoch)
        for inputs, labels in map(batch_of, loader):
            loss = torch.nn.functional.cross_entropy(model(inputs), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            found.append(loss.item())
    return found


WORKERS = pytest.mark.parametrize(
    "workers", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}], ids=str
)


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    torchvision, root = pytest.importorskip("torchvision"), tmp_path_factory.mktemp("pictures")
    for index in range(24):
        (root / str(index % 2)).mkdir(exist_ok=True)
        pixels = np.random.default_rng(index).integers(0, 128 + 127 * (index % 2), (60, 80, 3), np.uint8)
        PIL.Image.fromarray(pixels).save(root / str(index % 2) / f"{index}.jpg")
    steps = torchvision.transforms
    transform = steps.Compose([steps.RandomResizedCrop(48), steps.RandomHorizontalFlip(), steps.ToTensor()])
    return torchvision.datasets.ImageFolder(root, transform)


@WORKERS
def test_an_image_folder_trains_to_torchs_losses(pictures, workers):
    def run(cls, **more):
        return losses(cls(pictures, 4, shuffle=True, **workers, **more), 3 * 48 * 48, tuple)

    with notices() as said:
        assert run(DataLoader) == run(DataLoader, mode="torch") == run(data.DataLoader)
        assert len(run(DataLoader, mode="pooled")) == 18
    assert not said


def test_torchvisions_tensor_subclasses_reach_the_collate_function():
    tv_tensors = pytest.importorskip("torchvision.tv_tensors")

    def sample(index):
        return tv_tensors.BoundingBoxes(torch.ones(index, 4), format="XYWH", canvas_size=(9, index))

    for index, (boxes,) in enumerate(DataLoader(Samples(sample, 4), num_workers=2, collate_fn=list)):
        assert (type(boxes), boxes.canvas_size, len(boxes)) == (tv_tensors.BoundingBoxes, (9, index), index)


class Augmented(Samples):
    def __init__(self, seed=None):
        steps = pytest.importorskip("albumentations")
        self.length = 24
        self.of_images, self.of_masks = (
            steps.Compose([steps.RandomCrop(8, 8), steps.HorizontalFlip()], seed=seed) for _ in range(2)
        )

    def __getitem__(self, index):
        picture = np.arange(256, dtype=np.uint8).reshape(16, 16)
        return self.of_images(image=picture)["image"], self.of_masks(image=picture)["image"]


def test_in_a_pool_the_loaders_seed_decides_an_unseeded_compose_also_after_a_resume():
    def make(workers):
        return DataLoader(Augmented(), 4, num_workers=workers, generator=seeded(), mode="pooled")

    with notices() as said:
        expected, loader, resumed = list(make(2)), make(0), make(3)
        first = list(itertools.islice(loader, 2))
        resumed.load_state_dict(loader.state_dict())
        assert_same(first + list(resumed), expected)
    assert len(torch.cat([images for images, _ in expected]).unique(dim=0)) > 12 and not said


@pytest.mark.parametrize("mode", [None, "pooled"])
def test_two_composes_with_one_seed_stay_in_step(mode):
    loader = DataLoader(Augmented(7), 4, num_workers=2, mode=mode)
    assert all(torch.equal(images, masks) for images, masks in loader)


def rows(count):
    datasets = pytest.importorskip("datasets")
    table = {"id": range(count), "x": [[float(n % 2), n / count] for n in range(count)]}
    return datasets.Dataset.from_dict(table)


def shuffled_stream(count):
    return rows(count).to_iterable_dataset(num_shards=4).shuffle(seed=1, buffer_size=count // 10)


def ids(loader):
    return [number for batch in loader for number in batch["id"].tolist()]


@WORKERS
def test_held_out_rows_of_a_stream_are_never_trained_on(workers):
    def epochs(cls):
        stream = shuffled_stream(1000)
        held_out, train = (cls(part, 50, **workers) for part in (stream.take(200), stream.skip(200)))
        return ids(held_out), [ids(train) for _ in range(3)]

    with notices() as said:
        held_out, trained = epochs(DataLoader)
    assert (held_out, trained) == epochs(data.DataLoader)
    assert not set(held_out) & set(itertools.chain(*trained)) and not said


def test_nor_under_the_service(make_loader):
    stream = shuffled_stream(1000)
    loader = make_loader(from_dataset(stream.skip(200)).sharding_filter().batch(50).collate())
    assert [ids(loader) for _ in range(3)] == [ids(data.DataLoader(stream.skip(200), 50, num_workers=1))] * 3


def test_a_streams_epoch_in_shared_memory_is_the_callers_alone(start_method):
    stream, orders = shuffled_stream(40), set()
    loader = DataLoader(
        stream, 10, num_workers=2, persistent_workers=True, multiprocessing_context=start_method
    )
    with notices() as said:
        for epoch in range(12):
            stream.set_epoch(epoch)
            orders.add(tuple(ids(loader)))
            assert stream.epoch == epoch
            if epoch == 5:
                kill(loader.stats().worker_pids[0])
    assert len(orders) == 12 and {tuple(sorted(order)) for order in orders} == {tuple(range(40))}
    assert len(said) == 1 and "SIGKILL" in said[0]


@WORKERS
def test_a_shuffled_stream_trains_to_torchs_losses(workers):
    def run(cls, **more):
        stream = shuffled_stream(80).with_format("torch")
        return losses(cls(stream, 8, **workers, **more), 2, lambda b: (b["x"], b["id"] % 2), stream.set_epoch)

    with notices() as said:
        assert run(DataLoader) == run(DataLoader, mode="torch") == run(data.DataLoader)
    assert not said


@pytest.mark.each_value_once
@pytest.mark.filterwarnings("ignore:Worker")
@pytest.mark.parametrize("front", ["DataLoader", "service"])
@pytest.mark.parametrize("mishap", ["resume", "death"])
def test_a_shuffled_stream_loses_no_row_late_in_a_long_epoch(make_loader, tmp_path, front, mishap):
    def make(see=int):
        stream = shuffled_stream(4000).map(lambda row: {"id": see(row["id"])})
        if front == "service":
            return make_loader(from_dataset(stream).batch(1).collate())
        return DataLoader(stream, num_workers=2)

    expected = ids(make())
    loader = make(DieOnce(tmp_path, {expected[2400]}) if mishap == "death" else int)
    found = ids(itertools.islice(loader, 2400 if mishap == "resume" else None))
    if mishap == "resume":
        (second := make()).load_state_dict(loader.state_dict())
        found += ids(second)
    assert found == expected and sorted(found) == list(range(4000))


def test_a_seeded_stream_and_a_table_resume_without_a_warning():
    for make in (shuffled_stream, rows):
        loader, resumed = (DataLoader(make(80), 8, num_workers=2) for _ in range(2))
        first = ids(itertools.islice(loader, 3))
        resumed.load_state_dict(loader.state_dict())
        with notices() as said:
            assert sorted(first + ids(resumed)) == list(range(80))
        assert not said


@pytest.fixture
def shards(tmp_path):
    paths = [str(tmp_path / f"{number}.tar") for number in range(4)]
    for number, path in enumerate(paths):
        with tarfile.open(path, "w") as archive:
            for index in range(number, 200, 4):
                member = tarfile.TarInfo(f"{index}.cls")
                member.size = len(str(index))
                archive.addfile(member, io.BytesIO(str(index).encode()))
    return paths


@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("shuffles", [False, True])
def test_a_resumed_webdataset_is_whole_or_refused(shards, shuffles):
    def make():
        stream = pytest.importorskip("webdataset").WebDataset(shards, shardshuffle=shuffles and 4)
        stream = stream.shuffle(50) if shuffles else stream
        return DataLoader(stream.decode().rename(id="cls"), 10, num_workers=2)

    loader, resumed = make(), make()
    with notices() as said:
        assert sorted(ids(loader)) == list(range(200))
        first = ids(itertools.islice(loader, 7))
        resumed.load_state_dict(loader.state_dict())
        if shuffles:  # from the clock
            with pytest.raises(ValueError, match="exact_resume=False"):
                ids(resumed)
        else:
            assert sorted(first + ids(resumed)) == list(range(200))
    assert not said


@pytest.mark.filterwarnings("ignore:::lightning")
@pytest.mark.parametrize("mode", ["auto", "torch"])
def test_workers_end_when_lightnings_fit_returns(tmp_path, mode):
    lightning, pids = pytest.importorskip("lightning.pytorch"), set()

    class Model(lightning.LightningModule):
        def configure_optimizers(self):
            return torch.optim.SGD([torch.zeros((), requires_grad=True)], lr=0.1)

        def training_step(self, batch):
            pids.update(loader.stats().worker_pids)

    loader = DataLoader(range(8), 2, num_workers=2, persistent_workers=True, mode=mode)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    lightning.Trainer(max_epochs=2, default_root_dir=tmp_path, **quiet).fit(Model(), loader)
    assert len(pids) == 2 and all(map(is_gone, pids))
