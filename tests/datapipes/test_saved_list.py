"""`SharedList.save` and `open`."""

import copy
import multiprocessing
import os
import pickle
import re
import resource
from pathlib import Path

import psutil
import pytest
import torch
from support import StockLoader, anonymous_bytes, assert_same, in_forked_child, run_script, shared_bytes
from torch.utils import data

from torchdata_ext import DataLoader, SharedList, from_dataset

FIXTURE = Path(__file__).parents[1] / "fixtures" / "shared_list_v1.records"
RECORDS = [{"path": f"é/{n}.jpg", "boxes": torch.arange(n, dtype=torch.int16)} for n in range(5)]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "new" / "records"


@pytest.mark.parametrize("part", [slice(None), slice(None, None, -1), slice(1, 4), slice(0)], ids=str)
def test_a_list_or_a_slice_opens_as_it_was_saved(path, part):
    SharedList(RECORDS)[part].save(path)
    opened = SharedList.open(path)
    assert_same(list(opened), RECORDS[part])
    opened[::2].save(path)  # over its own file
    assert_same(list(opened), RECORDS[part])
    assert_same(list(SharedList.open(str(path))), RECORDS[part][::2])
    assert os.listdir(path.parent) == ["records"]


def test_a_file_of_version_1_opens():
    assert_same(list(SharedList.open(FIXTURE)), RECORDS)


def test_two_ranks_hold_one_copy(path):
    SharedList(bytes(1000) for _ in range(20_000)).save(path)
    context = multiprocessing.get_context("fork")
    have_read, shares = context.Barrier(2), context.Array("q", 2)

    def rank(number):
        before = anonymous_bytes("self")
        records = SharedList.open(path)
        assert sum(map(len, records)) == 20_000_000
        assert anonymous_bytes("self") - before < 2_000_000
        have_read.wait()
        shares[number] = sum(area.pss for area in psutil.Process().memory_maps() if area.path == str(path))
        have_read.wait()

    ranks = [context.Process(target=rank, args=(number,)) for number in range(2)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    assert sum(shares) == pytest.approx(path.stat().st_size, rel=0.01)


def file_and_item(item):
    return [area.path for area in psutil.Process().memory_maps() if area.path.endswith("/records")], item


@pytest.mark.parametrize("cls", [DataLoader, data.DataLoader])
def test_workers_map_the_same_file(path, cls, start_method):
    SharedList(range(50_000)).save(path)
    opened = SharedList.open(path)[:2]
    loader = cls(opened, None, num_workers=1, collate_fn=file_and_item, multiprocessing_context=start_method)
    assert list(loader) == [([str(path)], 0), ([str(path)], 1)]


def test_copies_share_the_mapping_and_a_pickle_needs_no_file(path):
    SharedList(range(50_000)).save(path)
    opened, before = SharedList.open(path), shared_bytes()
    path.unlink()
    loader = StockLoader(from_dataset(copy.deepcopy(opened)[:3]))
    assert list(loader) == [0, 1, 2] and shared_bytes() == before
    loader.shutdown()
    assert pickle.loads(pickle.dumps(opened[5:8])) == [5, 6, 7]
    del opened, loader
    assert str(path) not in Path("/proc/self/maps").read_text()


def test_a_worker_refuses_a_file_that_has_other_records_by_now(path):
    SharedList(range(5)).save(path)
    loader = DataLoader(SharedList.open(path), 5, num_workers=1, multiprocessing_context="forkserver")
    SharedList(range(5)).save(path)
    assert next(iter(loader)).tolist() == list(range(5))
    SharedList(range(1, 6)).save(path)
    with pytest.raises(Exception, match=re.escape(f"{path} has other records")):
        list(loader)


@pytest.mark.slow
def test_a_spawned_worker_knows_the_main_scripts_classes(tmp_path):
    script = """
        import dataclasses
        from torchdata_ext import DataLoader, SharedList

        if __name__ == "__main__":
            @dataclasses.dataclass
            class Record:
                number: int

            SharedList([Record(7)]).save("records")
            records = SharedList.open("records")
            print(*DataLoader(records, None, num_workers=1, multiprocessing_context="spawn"))
    """
    assert run_script(tmp_path, script) == "Record(number=7)\n"


def test_a_file_that_is_cut_anywhere_is_named(tmp_path):
    content, path = FIXTURE.read_bytes(), tmp_path / "records"
    for size in range(len(content)):
        path.write_bytes(content[:size])
        with pytest.raises(ValueError, match=f"{re.escape(str(path))}.*(truncated|start is missing)"):
            SharedList.open(path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda content: pickle.dumps(RECORDS), "is not a saved SharedList"),
        (lambda content: content.replace(b"\n", b"\r\n"), "is not a saved SharedList"),
        (lambda content: content.replace(b"SharedList 1", b"SharedList 2"), "is a SharedList of format 2"),
        (lambda content: content.replace(b'"count": 5', b'"count": 4'), "is damaged"),
        (lambda content: content.replace(b'"count"', b'"mount"'), "has a truncated or damaged header"),
        (lambda content: content + b"\n", "is too long"),
    ],
)
def test_a_foreign_newer_or_changed_file_is_named(tmp_path, change, message):
    path = tmp_path / "records"
    path.write_bytes(change(FIXTURE.read_bytes()))
    with pytest.raises(ValueError, match=re.escape(f"{path} {message}")):
        SharedList.open(path)


def test_a_save_that_fails_leaves_the_old_file(path):
    SharedList([1]).save(path)
    larger = SharedList(range(1000))

    def on_a_full_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, resource.RLIM_INFINITY))
        with pytest.raises(OSError, match=re.escape(f"'{path}'")):
            larger.save(path)

    in_forked_child(on_a_full_disk)
    assert SharedList.open(path) == [1] and os.listdir(path.parent) == ["records"]
    with pytest.raises(ValueError, match="is a folder"):
        larger.save(path.parent)
