"""Workers see the caller's ``set_epoch``, and the loader calls hooks only under ``hooks=True``."""

import copy
import multiprocessing
import pickle
import random
import time
import weakref
from pathlib import Path

import cloudpickle
import numpy as np
import pytest
import torch
from mishaps import kill, notices
from support import DieOnce, Log, keep_all
from torch.utils import data

from torchdata_ext import DataLoader, DataLoader2, MemoryAwareReadingService, from_dataset

pytestmark = pytest.mark.filterwarnings("ignore:.*It is replaced")

FRONTS = {
    "no workers": {},
    "new workers": {"num_workers": 2},
    "persistent": {"num_workers": 2, "persistent_workers": True},
    "persistent, pooled": {"num_workers": 2, "persistent_workers": True, "mode": "pooled"},
    "service, restarts": {"service": 2, "between_epochs": "restart"},
    "service": {"service": 2},
    "service, replicas": {"service": 2, "mode": "replicas"},
    "service, no workers": {"service": 0},
}
EVERY_FRONT = pytest.mark.parametrize("front", FRONTS)


def make(dataset, front, **more):
    arguments = {**FRONTS[front], **more}
    if "service" not in arguments:
        return DataLoader(dataset, None, **arguments)
    service = MemoryAwareReadingService(arguments.pop("service"), **arguments)
    return DataLoader2(from_dataset(dataset).sharding_filter(), reading_service=service)


def seen(loader):
    (value,) = set(loader)
    return value


def pids(loader):
    return getattr(loader, "reading_service", loader).stats().worker_pids


class Staged(data.Dataset):
    def __init__(self):
        self._stage = 0

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return self._stage

    def set_epoch(self, epoch):
        self._stage = epoch


class InADict(Staged):
    def __init__(self):
        self.settings = {"round": None}

    def __getitem__(self, index):
        return self.settings["round"]

    def set_epoch(self, epoch):
        self.settings["round"] = epoch


class Derived(Staged):
    def __getitem__(self, index):
        return self._stage // 100

    def set_epoch(self, epoch):
        self._move(100 * epoch)

    def _move(self, offset):
        self._stage = offset


class Slotted:
    __slots__ = ("now",)
    __len__ = Staged.__len__

    def __init__(self):
        self.now = -1

    def __getitem__(self, index):
        return self.now

    def set_epoch(self, epoch):
        self.now = epoch


class InATensor(Staged):
    def __init__(self):
        self.cell = torch.zeros((), dtype=torch.int64).share_memory_()

    def __getitem__(self, index):
        return int(self.cell)

    def set_epoch(self, epoch):
        self.cell.fill_(epoch)


class InAValue(Staged):
    def __init__(self):
        self.shared = multiprocessing.Value("i", 0)

    def __getitem__(self, index):
        return self.shared.value

    def set_epoch(self, epoch):
        self.shared.value = epoch


class StartsAtOne(Staged):
    def __init__(self):
        self._stage = 1


class Forwards(data.Dataset):
    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        return self.inner[index]

    def set_epoch(self, epoch):
        self.inner.set_epoch(epoch)


KINDS = [Staged, InADict, Derived, Slotted, InATensor, InAValue, StartsAtOne]


def with_the_callers_epochs(owner, dataset, front, epochs, early, **more):
    if early:
        owner.set_epoch(epochs[0])
    with notices() as said:
        loader, found = make(dataset, front, **more), []
        for number, epoch in enumerate(epochs):
            if number or not early:
                owner.set_epoch(epoch)
            found.append(seen(loader))
        loader.shutdown()
    return found, said


@pytest.mark.each_value_once
@EVERY_FRONT
@pytest.mark.parametrize(
    ("epochs", "early"), [([7, 3, 3, 3], True), ([0, 0, 5], False)], ids=["early", "late"]
)
def test_the_callers_epochs_win(front, epochs, early):
    dataset = Staged()
    assert with_the_callers_epochs(dataset, dataset, front, epochs, early) == (epochs, [])


@pytest.mark.parametrize("front", ["no workers", "persistent"])
@pytest.mark.parametrize("kind", KINDS[1:])
def test_wherever_the_epoch_is_kept_unless_it_is_changed_in_place(front, kind):
    dataset = kind()
    expected = [7, 7, 7] if (kind, front) == (InADict, "persistent") else [7, 3, 3]
    assert with_the_callers_epochs(dataset, dataset, front, [7, 3, 3], True) == (expected, [])


@pytest.mark.parametrize("front", ["persistent", "service"])
def test_but_not_under_mode_torch(front):
    dataset = Staged()
    assert with_the_callers_epochs(dataset, dataset, front, [7, 3], True, mode="torch") == ([7, 7], [])


class Binds(Staged):
    def __getitem__(self, index):
        return repr(self._stage)


@pytest.mark.parametrize(
    ("value", "is_sent"),
    [
        ([1, {"a": (2.0, None)}], True),
        (np.arange(3), True),
        (torch.ones(2), True),
        (Path("a"), True),
        (range(3), True),
        (torch.nn.Identity(), False),
        ([Staged()], False),
    ],
)
def test_plain_data_is_sent_and_no_worker_is_restarted(value, is_sent):
    loader = make(Binds(), "persistent")
    assert seen(loader) == "0"
    before = pids(loader)
    loader.dataset.set_epoch(value)
    assert seen(loader) == (repr(value) if is_sent else "0") and pids(loader) == before


def test_what_a_worker_has_done_to_an_attribute_is_not_undone_in_later_epochs():
    class Counts(Staged):
        def __getitem__(self, index):
            self._stage += 1
            return self._stage

    loader = DataLoader(Counts(), None, num_workers=1, persistent_workers=True)
    list(loader)
    loader.dataset.set_epoch(100)
    assert [*loader, *loader] == list(range(101, 109))


@pytest.mark.parametrize("front", ["no workers", "persistent", "service"])
def test_a_state_from_between_epochs_does_not_undo_it(front):
    class Saved(Staged):
        def state_dict(self):
            return {"_stage": self._stage}

        def load_state_dict(self, state):
            vars(self).update(state)

    datasets = Saved(), Saved()
    first, second = (make(dataset, front) for dataset in datasets)
    datasets[0].set_epoch(4)
    list(first)
    second.load_state_dict(first.state_dict())
    datasets[1].set_epoch(5)
    assert seen(second) == 5
    first.shutdown(), second.shutdown()


@pytest.mark.parametrize("front", ["no workers", "persistent", "service"])
@pytest.mark.parametrize("sets", ["subset's dataset", "wrapper", "wrapper's dataset"])
def test_also_inside_a_wrapper(front, sets):
    inner = Staged()
    outer = data.Subset(inner, [0, 1, 2]) if sets == "subset's dataset" else Forwards(inner)
    owner = outer if sets == "wrapper" else inner
    assert with_the_callers_epochs(owner, outer, front, [7, 3, 3], False) == ([7, 3, 3], [])


def test_under_each_start_method(start_method):
    dataset, context = Staged(), {"multiprocessing_context": start_method}
    assert with_the_callers_epochs(dataset, dataset, "persistent", [7, 3, 3], True, **context) == (
        [7, 3, 3],
        [],
    )


@pytest.mark.parametrize("front", ["no workers", "new workers", "service"])
def test_a_new_loader_for_each_epoch(front):
    dataset = Staged()
    runs = [with_the_callers_epochs(dataset, dataset, front, [epoch], True) for epoch in range(3)]
    assert runs == [([0], []), ([1], []), ([2], [])]


class StagedPipe(data.IterDataPipe):
    stage = None

    def __iter__(self):
        yield from [self.stage] * 4

    def set_epoch(self, epoch):
        self.stage = epoch


@pytest.mark.parametrize("front", ["service", "service, replicas", "service, no workers"])
def test_a_pipe_is_set_although_the_loader_runs_a_copy_of_it(front):
    pipe = StagedPipe()
    assert with_the_callers_epochs(pipe, pipe, front, [7, 3, 3], True) == ([7, 3, 3], [])


def test_an_attribute_that_is_assigned_directly_counts_as_set():
    dataset = Staged()
    loader = make(dataset, "persistent")
    dataset._stage = 4
    assert seen(loader) == 4
    dataset._stage = 9
    assert [seen(loader), seen(loader)] == [9, 9]


class Shuffles(data.IterableDataset):
    def __init__(self):
        self.order = list(range(24))

    def set_epoch(self, epoch):
        self.order = random.SystemRandom().sample(self.order, 24)

    def __iter__(self):
        info = data.get_worker_info()
        return iter(self.order[info.id :: info.num_workers])


def test_workers_and_their_successors_get_the_very_result_of_each_call():
    dataset = Shuffles()
    loader = make(dataset, "persistent")
    for epoch in range(4):
        dataset.set_epoch(epoch)
        with notices():
            assert list(loader) == dataset.order
        if epoch == 1:
            kill(pids(loader)[0])
    loader.shutdown()


@EVERY_FRONT
def test_an_object_that_is_never_set_is_left_alone(front):
    with notices() as said:
        loader = make(StartsAtOne(), front)
        assert [seen(loader) for _ in range(3)] == [1, 1, 1]
        loader.shutdown()
    assert not said


@pytest.mark.parametrize("front", ["no workers", "persistent", "service, no workers"])
@pytest.mark.parametrize("kind", KINDS)
def test_with_hooks_every_kind_is_counted(front, kind):
    loader = make(kind(), front, hooks=True)
    assert [seen(loader) for _ in range(3)] == [0, 1, 2]
    loader.shutdown()


@pytest.mark.each_value_once
@pytest.mark.parametrize("front", ["persistent", "service"])
@pytest.mark.parametrize("mode", [None, "torch", "auto"])
def test_the_count_survives_a_checkpoint(front, mode):
    first, second = (make(Staged(), front, hooks=True, mode=mode) for _ in range(2))
    next(iter(first)), list(first)
    second.load_state_dict(first.state_dict())
    assert seen(second) == seen(first) == 2
    first.shutdown(), second.shutdown()


class Logs(Staged):
    def __init__(self, log):
        self._stage, self.log = 0, log

    def release(self):
        self.log("release")


@pytest.mark.parametrize("front", ["no workers", "persistent", "service"])
@pytest.mark.parametrize(("hooks", "epochs"), [(True, [0, 1]), (False, [0, 0]), (None, [0, 0])])
def test_the_argument_settles_it(tmp_path, front, hooks, epochs):
    log = Log(tmp_path / "log")
    with notices() as said:
        loader = make(Logs(log), front, hooks=hooks)
        assert [seen(loader), seen(loader)] == epochs
        loader.shutdown()
    assert bool(log.lines()) == bool(hooks) and not said


def test_with_hooks_the_loader_counts_on_from_an_epoch_attribute():
    class Dated(Staged):
        epoch = 0

        def set_epoch(self, epoch):
            self.epoch = self._stage = epoch

    loader = DataLoader(Dated(), None, num_workers=1, persistent_workers=True, hooks=True)
    found = [next(iter(loader)) for _ in range(2)]
    loader.dataset.set_epoch(40)
    assert found + [next(iter(loader)) for _ in range(2)] == [0, 1, 40, 41]


class Reader:
    is_open = True

    def __getitem__(self, index):
        assert self.is_open
        return 0

    def release(self):
        self.is_open = False


class HoldsAReader(Staged):
    def __init__(self):
        self.reader = Reader()
        self.read = self.reader.__getitem__

    def __getitem__(self, index):
        return self.read(index)

    def set_epoch(self, epoch, step):
        raise AssertionError("called")

    def release(self, handle):
        raise AssertionError("called")


@pytest.mark.parametrize("front", ["no workers", "persistent", "service, no workers"])
def test_a_held_reader_and_methods_of_another_signature_are_left_alone(front):
    with notices() as said:
        loader = make(HoldsAReader(), front)
        assert [seen(loader), seen(loader)] == [0, 0]
        loader.shutdown()
    assert not said


def test_with_hooks_parts_and_transforms_are_released():
    class Part(Reader):
        __len__ = Staged.__len__

    class Transform:
        released = 0

        def __call__(self, item):
            return item

        def release(self):
            self.released += 1

    part, transform = Part(), Transform()
    list(DataLoader(data.ConcatDataset([part]), None, collate_fn=transform, hooks=True))
    assert not part.is_open and transform.released == 1


class RanksHalf(data.IterableDataset):
    def __init__(self, rank, by_epoch):
        self.rank, self.epoch, self.rng = rank, 0, None if by_epoch else random.Random(0)

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        info = data.get_worker_info()
        order = (self.rng or random.Random(self.epoch)).sample(range(96), 96)
        return iter(order[self.rank :: 2][info.id :: info.num_workers])


@pytest.mark.parametrize("by_epoch", [True, False], ids=["by its epoch", "by its generator"])
@pytest.mark.parametrize("front", ["new workers", "persistent"])
def test_a_look_on_one_rank_does_not_part_the_ranks(front, by_epoch):
    loaders = [make(RanksHalf(rank, by_epoch), front, mode="auto") for rank in range(2)]
    next(iter(loaders[0]))
    for epoch in range(2):
        for loader in loaders:
            loader.dataset.set_epoch(epoch)
        assert sorted([*loaders[0], *loaders[1]]) == list(range(96))


class SeededByItsEpoch(data.IterableDataset):
    def __init__(self):
        self.rng = random.Random()

    def set_epoch(self, epoch):
        self.rng.seed(epoch)

    def __iter__(self):
        return iter(self.rng.sample(range(20), 20))


class MakesAGenerator(SeededByItsEpoch):
    def set_epoch(self, epoch):
        self.rng = random.Random(epoch)


@pytest.mark.parametrize("mode", [None, "auto"])
@pytest.mark.parametrize(("kind", "persistent"), [(SeededByItsEpoch, False), (MakesAGenerator, True)])
def test_a_generator_that_the_callers_set_epoch_seeds_is_not_reseeded(mode, kind, persistent):
    dataset = kind()
    loader = DataLoader(dataset, None, num_workers=1, persistent_workers=persistent, mode=mode)
    for epoch in (7, 3, 3):
        dataset.set_epoch(epoch)
        assert list(loader) == random.Random(epoch).sample(range(20), 20)


def test_a_watched_object_pickles_and_copies_as_before():
    class Local(Staged):
        def set_epoch(self, epoch):
            self._stage = epoch

    dataset, local, method = Staged(), Local(), Staged.set_epoch
    before = pickle.dumps(dataset)
    loaders = [make(one, "service, no workers") for one in (dataset, local)]
    assert pickle.dumps(dataset) == before and vars(dataset) == {"_stage": 0} and Staged.set_epoch is method
    assert b"torchdata_ext" not in cloudpickle.dumps(local)
    for twin in (copy.copy(dataset), copy.deepcopy(dataset), pickle.loads(before)):
        twin.set_epoch(5)
        assert (twin[0], dataset[0]) == (5, 0)
    pickle.loads(pickle.dumps(dataset.set_epoch))(6)
    assert next(iter(loaders[0])) == 0


def test_a_stream_with_a_state_dict_keeps_its_epoch_and_generators():
    class Resumable(SeededByItsEpoch):
        def state_dict(self):
            return {}

        def set_epoch(self, epoch):
            raise AssertionError("called")

    dataset = Resumable()
    dataset.rng.seed(1)
    expected = random.Random(1).sample(range(20), 20)
    pipe = from_dataset(dataset).sharding_filter().filter(keep_all)
    service = MemoryAwareReadingService(2, between_epochs="restart", mode="auto")
    with notices() as said, DataLoader2(pipe, reading_service=service) as graph:
        loader = DataLoader(dataset, None, num_workers=1, mode="auto")
        assert [list(loader), list(loader), list(graph), list(graph)] == [expected] * 4
    assert not said


class Switches(Staged):
    def __init__(self):
        self.augments = True

    def __getitem__(self, index):
        return 0 if self.augments else 12

    def set_epoch(self, epoch):
        self.augments = epoch < 10


class SwitchesByABranch(Switches):
    def set_epoch(self, epoch):
        if epoch >= 10:
            self.augments = False


@pytest.mark.parametrize("kind", [Switches, SwitchesByABranch])
def test_an_early_call_that_only_turns_a_switch(kind):
    dataset = kind()
    assert with_the_callers_epochs(dataset, dataset, "new workers", [12], True) == ([12], [])


def test_a_private_epoch_beside_shared_memory_reaches_persistent_workers():
    class ReadsShared(InATensor):
        _stage, __getitem__ = 0, Staged.__getitem__

        def set_epoch(self, epoch):
            self._stage = epoch + int(self.cell)

    dataset = ReadsShared()
    assert with_the_callers_epochs(dataset, dataset, "persistent", [0, 4, 2], False) == ([0, 4, 2], [])


@pytest.mark.parametrize(
    "front", ["no workers", "new workers", "persistent", "service", "service, no workers"]
)
def test_data_that_the_caller_replaces_is_freed_at_once(front):
    dataset = Staged()
    dataset.table = torch.zeros(8)
    old, loader = weakref.ref(dataset.table), make(dataset, front)
    dataset.set_epoch(0)
    list(loader)
    dataset.table = torch.ones(8)
    assert old() is None
    loader.shutdown()


class AddsTheDifference(InATensor):
    """Hugging Face's way to store an epoch, with time for another worker between the read and the write."""

    def set_epoch(self, epoch):
        difference = epoch - self.cell
        time.sleep(0.05)
        self.cell += difference


@pytest.mark.each_value_once
@pytest.mark.parametrize("front", ["new workers", "persistent", "service", "service, replicas"])
@pytest.mark.parametrize("wrapped", [False, True])
def test_workers_take_turns_to_set_an_epoch_in_shared_memory(front, wrapped):
    dataset = AddsTheDifference()
    loader = make(Forwards(dataset) if wrapped else dataset, front, hooks=True)
    assert [seen(loader) for _ in range(4)] == [0, 1, 2, 3]
    loader.shutdown()


class DiesWhileItSets(AddsTheDifference):
    def __init__(self, folder):
        super().__init__()
        self.die = DieOnce(folder, {1})

    def set_epoch(self, epoch):
        super().set_epoch(self.die(epoch))


def test_a_worker_that_dies_in_its_turn_does_not_hold_up_the_others(tmp_path, start_method):
    loader = make(
        DiesWhileItSets(tmp_path),
        "persistent",
        hooks=True,
        mode="pooled",
        multiprocessing_context=start_method,
    )
    assert [seen(loader) for _ in range(3)] == [0, 1, 2] and (tmp_path / "died-1").exists()
    loader.shutdown()
