import copy
import os
import pickle
import sys
import warnings
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import DataLoader, default_collate

from torchdata_ext.datapipes.memmap_array import MemmapArray

VALUES = np.arange(120, dtype=np.float32).reshape(10, 3, 4)

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def save(path, array, version=None):
    with open(path, "wb") as file:
        np.lib.format.write_array(file, array, version=version)
    return path


def collate(array):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        return default_collate(list(array))


def mappings(path):
    return Path("/proc/self/maps").read_text().count(str(path))


@pytest.fixture
def npy(tmp_path):
    return save(tmp_path / "rows.npy", VALUES)


@pytest.fixture
def raw(tmp_path):
    VALUES.tofile(tmp_path / "rows.bin")
    return tmp_path / "rows.bin"


@pytest.mark.parametrize("dtype", ["<f4", ">f4", ">i2", "f2", "u1", ">c8", "?", ">i8"])
@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("shape", [(120,), (10, 3, 4)])
def test_rows_collate_without_warnings(tmp_path, dtype, order, shape):
    values = np.array(VALUES.reshape(shape), dtype, order=order)
    array = MemmapArray(save(tmp_path / "a.npy", values))
    assert (len(array), array.shape) == (shape[0], shape)
    batch = collate(array).numpy()
    assert batch.dtype == array.dtype == np.dtype(dtype).newbyteorder("=")
    assert np.array_equal(batch, values)
    assert array[1].flags.c_contiguous


def test_structured_rows_are_dicts(tmp_path):
    fields = [("метка", ">i4"), ("box", "<f4", (2, 2)), ("name", "U5"), ("more", [("ok", "?")])]
    values = np.array([(n, np.full((2, 2), n), f"n{n}", (n % 2,)) for n in range(3)], fields)
    array = MemmapArray(save(tmp_path / "a.npy", values, version=(3, 0)))
    batch = collate(array)
    assert batch["метка"].tolist() == [0, 1, 2]
    assert np.array_equal(batch["box"], values["box"])
    assert batch["name"] == ["n0", "n1", "n2"]
    assert batch["more"]["ok"].tolist() == [False, True, False]
    array[1]["box"][:] = 9
    assert array[1]["box"].max() == 1
    assert array[1:]["метка"].tolist() == [1, 2]


def test_strings_collate(tmp_path):
    array = MemmapArray(save(tmp_path / "a.npy", np.array([["a", "bc"], ["é", ""]], ">U2")))
    assert array[1] == ["é", ""]
    assert [list(column) for column in collate(array)] == [["a", "é"], ["bc", ""]]


@pytest.mark.parametrize(
    "index", [-1, np.int32(3), slice(2, 9, 3), [4, 1], (2, slice(1, None)), VALUES[:, 0, 0] > 50], ids=repr
)
def test_indexing_is_numpys_and_gives_a_copy(npy, index):
    array = MemmapArray(npy)
    assert type(array[index]) is np.ndarray
    array[index][...] = -1
    assert np.array_equal(array[index], VALUES[index])
    assert np.array_equal(np.load(npy), VALUES)


def test_tensors_as_indices_and_indices_out_of_range(npy):
    array = MemmapArray(npy)
    assert array[torch.tensor(2)].shape == (3, 4)
    assert array[torch.tensor([2])].shape == (1, 3, 4)
    with pytest.raises(IndexError, match=r"rows\.npy.*10"):
        array[10]


def test_raw_files(raw):
    assert np.array_equal(MemmapArray(raw, "float32")[:], VALUES.ravel())
    assert np.array_equal(MemmapArray(raw, np.float32, 120)[:], VALUES.ravel())
    assert np.array_equal(MemmapArray(raw, "float32", (10, 3, 4))[:], VALUES)
    assert np.array_equal(MemmapArray(raw, "float32", [-1, 3, 4], offset=48)[:], VALUES[1:])
    assert np.array_equal(MemmapArray(raw, "(3,4)f4")[:], VALUES)
    assert MemmapArray(raw.rename(raw.with_suffix(".npy")), "float32").shape == (120,)


def test_other_npy_headers(tmp_path, npy):
    assert np.array_equal(MemmapArray(save(tmp_path / "2.npy", VALUES, version=(2, 0)))[:], VALUES)
    assert MemmapArray(npy, "float32", (-1, 3, 4)).shape == (10, 3, 4)
    npy.write_bytes(npy.read_bytes().replace(b"(10, 3, 4), }   ", b"(10L, 3L, 4L), }"))
    assert np.array_equal(MemmapArray(npy)[:], VALUES)
    no_rows = MemmapArray(save(tmp_path / "0.npy", VALUES[:0]))
    assert (len(no_rows), list(no_rows)) == (0, [])


def test_odd_and_relative_paths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    array = MemmapArray(save("данные 数据.npy", VALUES))
    monkeypatch.chdir(tmp_path.parent)
    assert np.array_equal(array[3], VALUES[3])


@linux_only
def test_it_maps_at_the_first_read_once_and_without_a_descriptor(npy):
    descriptors = psutil.Process().num_fds()
    array = MemmapArray(npy)
    assert mappings(npy) == 0
    rows = [*array, *array]
    assert mappings(npy) == 1
    assert psutil.Process().num_fds() <= descriptors
    del array
    assert mappings(npy) == 0
    assert np.array_equal(rows[3], VALUES[3])


@linux_only
@pytest.mark.parametrize(("advice", "flags"), [("normal", set()), ("random", {"rr"}), ("sequential", {"sr"})])
def test_advice_reaches_the_kernel(npy, advice, flags):
    array = pickle.loads(pickle.dumps(MemmapArray(npy, advice=advice)))
    array[0]
    entry = Path("/proc/self/smaps").read_text().split(str(npy))[1]
    assert set(entry.split("VmFlags:")[1].splitlines()[0].split()) & {"rr", "sr"} == flags


class Scaled(MemmapArray):
    def __getitem__(self, index):
        return super().__getitem__(index) * self.factor


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_keeps_what_a_subclass_added(npy, clone):
    array = Scaled(npy)
    array.factor = 2
    array[0]
    assert np.array_equal(clone(array)[4], 2 * VALUES[4])


def test_the_first_pickled_form_still_opens(raw):
    state = {"version": 1, "path": str(raw), "advice": "normal", "dtype": np.dtype("f4"), "shape": (10, 3, 4)}
    array = MemmapArray.__new__(MemmapArray)
    array.__setstate__(state | {"offset": 0, "fortran_order": False, "is_npy": False, "attributes": {}})
    assert np.array_equal(array[:], VALUES)
    with pytest.raises(ValueError, match="newer"):
        array.__setstate__({"version": 99})


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_get_a_200_mb_file_without_a_copy(tmp_path, method):
    order = [49_999, 0, 123, 25_000]
    sparse = np.lib.format.open_memmap(tmp_path / "big.npy", "w+", np.int32, (50_000, 1000))
    sparse[order, 7] = order
    del sparse
    array = MemmapArray(tmp_path / "big.npy")
    array[0]
    assert len(pickle.dumps(array)) < 1000
    loader = DataLoader(array, batch_size=2, sampler=order, num_workers=2, multiprocessing_context=method)
    assert torch.cat(list(loader))[:, 7].tolist() == order


def test_a_missing_file_or_a_directory(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"gone\.npy"):
        MemmapArray(tmp_path / "gone.npy")
    with pytest.raises(OSError, match=tmp_path.name):
        MemmapArray(tmp_path)


@pytest.mark.parametrize(
    ("size", "cause"),
    [(0, "is empty"), (3, "no .npy header"), (7, "truncated"), (50, "truncated"), (607, "608")],
)
def test_an_empty_or_truncated_npy_file(npy, size, cause):
    os.truncate(npy, size)
    with pytest.raises(ValueError, match=rf"rows\.npy .*{cause}"):
        MemmapArray(npy)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({}, "give their type"),
        ({"dtype": "f4", "shape": (-1, 7)}, "no whole number of rows"),
        ({"dtype": "f4", "shape": (-1, 1000)}, "no whole number of rows"),
        ({"dtype": "f4", "shape": (11, 12)}, "truncated"),
        ({"dtype": "f4", "shape": (3, 4)}, r"\(-1, 3, 4\) if you gave the shape of one row"),
        ({"dtype": "f4", "shape": (10, -1)}, "only the first"),
        ({"dtype": "f4", "shape": (-1, 0)}, "no bytes"),
        ({"dtype": "f4", "offset": 480}, "offset"),
        ({"dtype": object}, "Python objects"),
    ],
)
def test_a_raw_file_that_does_not_fit(raw, arguments, cause):
    with pytest.raises(ValueError, match=rf"rows\.bin.*{cause}"):
        MemmapArray(raw, **arguments)


def test_arrays_that_cannot_be_mapped(tmp_path):
    with pytest.raises(ValueError, match=r"a\.npy.*Python objects"):
        MemmapArray(save(tmp_path / "a.npy", np.array([{}, []], object)))
    with pytest.raises(ValueError, match=r"a\.npy.*single value"):
        MemmapArray(save(tmp_path / "a.npy", np.array(3)))
    np.savez(tmp_path / "a.npz", VALUES)
    for dtype in (None, "u1"):
        with pytest.raises(ValueError, match=r"a\.npz is a zip archive"):
            MemmapArray(tmp_path / "a.npz", dtype)


@pytest.mark.parametrize("arguments", [{"dtype": "i4"}, {"shape": (-1, 12)}, {"offset": 4}])
def test_arguments_that_contradict_the_header(npy, arguments):
    with pytest.raises(ValueError, match=r"rows\.npy is a \.npy file of float32"):
        MemmapArray(npy, **arguments)


def test_a_file_that_changed_before_the_first_read(npy, raw):
    from_npy, from_raw = MemmapArray(npy), MemmapArray(raw, "f4")
    save(npy, VALUES.astype(np.int32))
    os.truncate(raw, 8)
    with pytest.raises(ValueError, match=r"rows\.npy has changed"):
        from_npy[0]
    with pytest.raises(ValueError, match=r"rows\.bin is truncated"):
        from_raw[0]


def test_unknown_advice(npy):
    with pytest.raises(ValueError, match="'random'"):
        MemmapArray(npy, advice="fast")
