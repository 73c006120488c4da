"""A run that is saved and resumed equals the run that never stopped."""

import io
import json
import pickle
from pathlib import Path

import pytest
import torch
from support import Log, StockLoader, assert_same, draws, indices, keep_all, numbers, run_script, same, slow
from torchdata.dataloader2 import SequentialReadingService

from torchdata_ext import DataLoader2, MemoryAwareReadingService, from_dataset

FIXTURES = Path(__file__).parents[1] / "fixtures"
GRAPHS = {
    "indices": lambda: from_dataset(range(11)).shuffle().sharding_filter().map(draws).batch(3).collate(),
    "head": lambda: numbers(11).map(draws).shuffle().sharding_filter().batch(3).collate(),
    "replicas": lambda: numbers(11).shuffle().sharding_filter().map(draws).shuffle().batch(3).collate(),
}


def stored(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def states_and_futures(loader, epochs=2):
    """At every place in the first epochs: the state, and the rest of that epoch with two more."""
    seen, places = [], [(loader.state_dict(), 0, 0)]
    for epoch in range(epochs + 2):
        seen.append([])
        batches = iter(loader)
        places.append((loader.state_dict(), epoch, 0))
        for batch in batches:
            torch.rand(())  # as training does
            seen[-1].append(batch)
            places.append((loader.state_dict(), epoch, len(seen[-1])))
        places.append((loader.state_dict(), epoch + 1, 0))
    return [(s, [seen[e][step:], *seen[e + 1 : e + 3]]) for s, e, step in places if e < epochs]


@pytest.mark.parametrize("cls", [DataLoader2, StockLoader], ids=["ours", "torchdata"])
@pytest.mark.parametrize("seed", [None, slow(5)])
@pytest.mark.parametrize("name", GRAPHS)
def test_resuming_at_every_step(make_loader, name, seed, cls):
    cases = states_and_futures(make_loader(GRAPHS[name](), seed=seed, cls=cls), epochs=2 if seed else 1)
    assert len(cases) >= 6
    if cls is StockLoader and seed and "randomness_state" not in cases[0][0]:
        del cases[0]  # torchdata 0.6.1 saves no seed, and the service has not seen it before the first epoch
    for number, (state, future) in enumerate(cases):
        torch.manual_seed(number)
        workers = 2 if name == "replicas" else number % 3
        loader = make_loader(GRAPHS[name](), seed=None, cls=cls, num_workers=workers)
        loader.load_state_dict(stored(state) if cls is DataLoader2 else pickle.loads(pickle.dumps(state)))
        assert_same([list(loader) for _ in range(3)], future)
        loader.shutdown()


def test_resuming_twice_and_in_a_new_process(make_loader, tmp_path):
    loader = make_loader(GRAPHS["indices"](), seed=None)
    batches = iter(loader)
    next(batches)
    torch.save(loader.state_dict(), tmp_path / "first.pt")
    expected = [list(batches), list(loader)]
    script = """
        import torch
        from epochs.test_resume import GRAPHS, DataLoader2, MemoryAwareReadingService

        loader = DataLoader2(GRAPHS["indices"](), reading_service=MemoryAwareReadingService(3))
        loader.load_state_dict(torch.load("first.pt", weights_only=True))
        for batch in loader:
            break
        torch.save((batch, loader.state_dict()), "second.pt")
    """
    run_script(tmp_path, script)
    batch, state = torch.load(tmp_path / "second.pt", weights_only=True)
    loader.load_state_dict(state)  # also into a loader that has run
    loader.load_state_dict(loader.state_dict())
    assert_same([[batch, *loader], list(loader)], expected)


def test_a_pooled_plan_loads_nothing_that_it_skips(make_loader, tmp_path):
    log = Log(tmp_path / "loads")
    pipe = from_dataset(range(40)).shuffle().sharding_filter().map(log).batch(4)
    first = make_loader(pipe)
    for step, _ in enumerate(first, 1):
        if step == 7:
            break
    log.path.write_text("")
    second = make_loader(pipe)
    second.load_state_dict(first.state_dict())
    assert sorted(str(item) for batch in second for item in batch) == sorted(log.lines())
    assert len(log.lines()) == 12


def test_the_state_holds_no_data_and_restores_the_epochs_number(make_loader):
    loader = make_loader(from_dataset([bytes(1000)] * 1000).shuffle().map(len).batch(500))
    list(loader), list(loader)
    state = loader.state_dict()
    assert len(pickle.dumps(state)) < 2000
    loader.load_state_dict(state)
    list(loader)
    assert [epoch.epoch for epoch in loader.reading_service.stats().epochs] == [2]


class Unreplicable(torch.utils.data.IterDataPipe):
    def __init__(self, source):
        self.source = source

    def is_replicable(self):
        return False

    def __iter__(self):
        yield from self.source


def test_batches_are_counted_after_the_pipes_that_stay_with_the_caller():
    def make():
        pipe = Unreplicable(numbers(20).shuffle().sharding_filter().map(same)).shuffle(buffer_size=4).batch(3)
        return DataLoader2(pipe, reading_service=SequentialReadingService(MemoryAwareReadingService(2)))

    with make() as first, make() as second:
        batches = iter(first)
        next(batches), next(batches)
        second.load_state_dict(stored(first.state_dict()))
        assert [list(second), list(second)] == [list(batches), list(first)]


def test_manual_seed_still_repeats_an_unseeded_loaders_epoch(make_loader):
    loader, orders = make_loader(GRAPHS["indices"](), seed=None), []
    for seed in (1, 2, 1, 1):
        torch.manual_seed(seed)
        orders.append(indices(loader))
    assert orders[0] == orders[2] == orders[3] != orders[1]


def mid_epoch_state(loader):
    next(iter(loader))
    return loader.state_dict()


def test_replicas_refuse_another_worker_count_and_go_on_as_before(make_loader):
    state = mid_epoch_state(make_loader(GRAPHS["replicas"]()))
    loader = make_loader(GRAPHS["replicas"](), num_workers=3)
    with pytest.raises(ValueError, match=r"num_workers=2.*num_workers=3"):
        loader.load_state_dict(state)
    assert sorted(indices(loader)) == list(range(11))


@pytest.mark.parametrize(
    "other",
    [
        lambda: from_dataset(range(12)).shuffle().sharding_filter().map(draws).batch(3).collate(),
        lambda: from_dataset(range(11)).shuffle().sharding_filter().map(draws).batch(4).collate(),
        lambda: from_dataset(range(11)).shuffle().sharding_filter().map(keep_all).batch(3).collate(),
        lambda: from_dataset(range(11)).sharding_filter().map(draws).batch(3).collate(),
    ],
)
def test_a_state_from_another_graph_is_refused(make_loader, other):
    state = mid_epoch_state(make_loader(GRAPHS["indices"](), num_workers=0))
    with pytest.raises(ValueError, match=r"different graph: it had .* where this one has"):
        make_loader(other()).load_state_dict(state)


def test_damaged_and_newer_states_are_refused(make_loader):
    loader = make_loader(GRAPHS["indices"](), num_workers=0)
    state, saved = mid_epoch_state(loader), loader.reading_service.checkpoint()
    for damaged in (None, {}, {**state, "seed": 1}, {k: v for k, v in state.items() if k != "generator"}):
        with pytest.raises(ValueError, match="damaged"):
            loader.load_state_dict(damaged)
    for damaged in (b"", b"\xff", saved[:-9], saved.replace(b'"batches": 1', b'"batches": 2')):
        with pytest.raises(ValueError, match="damaged"):
            loader.reading_service.restore(GRAPHS["indices"](), damaged)
    with pytest.raises(ValueError, match=r"version 4.*newer.*Upgrade"):
        loader.load_state_dict({**state, "version": 4})
    with pytest.raises(ValueError, match="holds no graph"):
        DataLoader2.from_state(state, MemoryAwareReadingService(0))


def test_a_state_of_torchdatas_loader_opens_in_ours(make_loader):
    first = make_loader(GRAPHS["indices"](), cls=StockLoader)
    batches = iter(first)
    next(batches)
    with DataLoader2.from_state(first.state_dict(), MemoryAwareReadingService(1)) as second:
        assert_same([list(second), list(second)], [list(batches), list(first)])


@pytest.mark.parametrize("name", GRAPHS)
def test_a_version_1_state_resumes_as_it_did(make_loader, name):
    case = json.loads((FIXTURES / "dataloader2_states_v1.json").read_text())[name]
    loader = make_loader(GRAPHS[name](), seed=None)
    loader.load_state_dict(case["state"])
    assert [[[b["index"].tolist(), b["python"].tolist()] for b in loader] for _ in range(2)] == case["future"]


@pytest.mark.parametrize("place", [0, 1], ids=["between epochs", "in an epoch"])
@pytest.mark.parametrize("name", GRAPHS)
def test_a_version_1_checkpoint_of_the_service_resumes_as_it_did(make_loader, name, place):
    case = json.loads((FIXTURES / "service_states_v1.json").read_text())[name][place]
    loader = make_loader(GRAPHS[name](), seed=None, cls=StockLoader)
    loader.reading_service_state = case["checkpoint"].encode()  # which torchdata hands to `restore`
    assert [[[b["index"].tolist(), b["python"].tolist()] for b in loader] for _ in range(2)] == case["future"]
