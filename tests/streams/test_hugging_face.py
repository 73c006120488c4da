"""A real stream of Hugging Face's, from files."""

import json
import time

import pytest
from mishaps import notices
from support import DieOnce, Log

from streams.sources import loader_of
from torchdata_ext import from_dataset

datasets = pytest.importorskip("datasets")


@pytest.fixture
def stream(tmp_path):
    files = [tmp_path / f"{number}.jsonl" for number in range(4)]
    for number, file in enumerate(files):
        file.write_text("".join(json.dumps({"row": 30 * number + row}) + "\n" for row in range(30)))

    def stream(see=int):
        options = {"split": "train", "streaming": True, "cache_dir": str(tmp_path / "cache")}
        rows = datasets.load_dataset("json", data_files=list(map(str, files)), **options)
        return rows.map(lambda sample: {"row": see(sample["row"])})

    return stream


def rows(batches):
    return [row for batch in batches for row in batch["row"].tolist()]


def interrupted(first, second, steps):
    batches = iter(first)
    before = rows(next(batches) for _ in range(steps))
    second.load_state_dict(first.state_dict())
    return before, rows(second)


@pytest.mark.parametrize(("workers", "later", "shards"), [(0, 0, None), (2, 2, None), (2, 0, 4), (0, 3, 4)])
def test_it_resumes_without_mapping_a_row_twice(stream, tmp_path, workers, later, shards):
    expected, log = rows(loader_of(stream(), workers, num_shards=shards)), Log(tmp_path / "log")
    second = loader_of(stream(log), later, num_shards=shards, persistent_workers=bool(later))
    before, rest = interrupted(loader_of(stream(), workers, num_shards=shards), second, 14)
    assert before + rest == expected and sorted(map(int, log.lines())) == sorted(rest)
    assert rows(second) == expected  # the loaded state does not stick
    third = loader_of(stream(), later, num_shards=shards, persistent_workers=bool(later))
    third.load_state_dict(second.state_dict())
    assert rows(third) == expected


@pytest.mark.filterwarnings("ignore:Worker")
def test_a_later_epoch_and_a_death_under_the_service(stream, make_loader, tmp_path):
    def load(see=int, epoch=None):
        source = stream(see)
        if epoch is not None:
            source.set_epoch(epoch)
        return make_loader(from_dataset(source).bounded_shuffle("4KiB").batch(3).collate())

    before, rest = interrupted(load(epoch=3), load(DieOnce(tmp_path, {119})), 9)
    assert before + rest == rows(load(epoch=3)) and sorted(before + rest) == list(range(120))


def set_epoch_slowly(stream, epoch):
    """As the library does it, with time for another worker between the read and the write."""
    difference = epoch - stream._epoch
    time.sleep(0.2)
    stream._epoch += difference


@pytest.mark.parametrize("steps", [0, 1, 9])
@pytest.mark.parametrize("front", ["DataLoader", "no workers", "service"])
def test_all_workers_resume_in_the_saved_epoch(stream, make_loader, monkeypatch, front, steps):
    def load(epoch=0):
        (source := stream()).set_epoch(epoch)
        if front == "service":
            return make_loader(from_dataset(source).batch(3).collate())
        return loader_of(source, 0 if front == "no workers" else 2)

    expected = rows(load(3))
    first, second = load(3), load()
    monkeypatch.setattr(datasets.IterableDataset, "set_epoch", set_epoch_slowly)
    before, rest = interrupted(first, second, steps)
    assert before + rest == expected


def test_its_own_shuffle_buffer_loses_rows_only_without_exact_resume(stream):
    def load(**options):
        return loader_of(stream().shuffle(seed=1, buffer_size=10), **options)

    before, rest = interrupted(load(), load(), 14)
    assert before + rest == rows(load())
    with notices() as texts:
        before, rest = interrupted(load(), load(exact_resume=False), 14)
    assert len(texts) == 1 and "shuffle buffer" in texts[0] and not set(before) & set(rest)
