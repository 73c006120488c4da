"""What only a CUDA device can show. `make test-gpu` runs these, and without a GPU they are skipped."""

import gc

import pytest
import torch
from mishaps import kill, notices
from support import MIB, Filled, seeded, wait_until
from toys import Samples

from torchdata_ext import DataLoader, from_dataset

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")

CYCLES = 100_000_000  # of the GPU's clock, so about 50 ms
FRONTS = pytest.mark.parametrize("front", [None, "auto", "torch", "service"])


@pytest.fixture(scope="module", autouse=True)
def cuda_has_started():
    """CUDA keeps descriptors for good, which must not count as left by the first test."""
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.ones(1).pin_memory().cuda(non_blocking=True).sum().item()


@pytest.fixture
def load(make_loader):
    def load(front, size=4 * MIB, **arguments):
        if front != "service":
            return DataLoader(Samples(Filled(size)), 2, num_workers=2, mode=front, **arguments)
        return make_loader(
            from_dataset(Samples(Filled(size))).sharding_filter().batch(2).collate(), **arguments
        )

    return load


def stats(loader):
    return getattr(loader, "reading_service", loader).stats()


def extremes(values):
    return torch.stack([values.amin(1), values.amax(1)], 1)


def assert_every_value_was_right(found):
    assert torch.cat(found).tolist() == [[index, index] for index in range(22)]


@FRONTS
def test_the_next_batch_is_copied_while_the_step_runs(load, front):
    batches = iter(load(front, device="cuda"))
    torch.cuda._sleep(100 * CYCLES)  # a step that outlasts the loading of several batches
    step = torch.cuda.current_stream().record_event()
    first = next(batches)
    wait_until(lambda: torch.cuda.memory_allocated() >= 2 * first["data"].nbytes)
    assert (
        next(batches)["data"].is_cuda and not step.query()
    )  # a batch is handed over once its copy has ended
    torch.cuda.synchronize()


def test_sparse_batches_arrive_and_later_epochs_reserve_no_more_memory():
    def collate(_):
        return torch.eye(3).to_sparse(), torch.eye(3).to_sparse_csr(), torch.ones(4 * MIB)

    loader, reserved = DataLoader(range(8), num_workers=2, collate_fn=collate, device="cuda"), []
    for _ in range(8):
        assert all(tensor.is_cuda for batch in loader for tensor in batch)
        torch.cuda.synchronize()
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] - reserved[1] <= 32 * MIB


@FRONTS
def test_no_copy_reuses_device_memory_that_a_step_has_yet_to_read(load, front):
    found = []
    for batch in load(front, device="cuda"):
        torch.cuda._sleep(CYCLES)  # the loop runs far ahead of the device, and drops each batch early
        found.append(extremes(batch["data"]))
    assert_every_value_was_right(found)


@FRONTS
@pytest.mark.parametrize("pin_memory", [True, False])
def test_no_buffer_is_reused_before_the_callers_own_copy_has_ended(load, front, pin_memory):
    found = []
    for batch in load(front, pin_memory=pin_memory):
        assert batch["data"].is_pinned() == pin_memory
        torch.cuda._sleep(CYCLES)
        found.append(extremes(batch["data"].cuda(non_blocking=True)))
    assert_every_value_was_right(found)


@FRONTS
def test_a_worker_is_replaced_after_cuda_has_started(load, front):
    loader, found = load(front, device="cuda", prefetch_batches=2), []
    with notices():
        for step, batch in enumerate(loader):
            found.append(extremes(batch["data"]))
            if step == 2:
                kill(stats(loader).worker_pids[0])
    assert_every_value_was_right(found)
    assert stats(loader).restarts == 1


def pinned_bytes():
    now = torch.cuda.host_memory_stats()
    return max(now.get(f"{name}_bytes.current", 0) for name in ("allocated", "reserved"))


@pytest.mark.parametrize("arguments", [{"pin_memory": True}, {"device": "cuda"}], ids=str)
@pytest.mark.parametrize(("front", "workers"), [("auto", 2), ("torch", 2), ("auto", 0), ("torch", 0)])
def test_pinned_memory_stays_in_the_budget_and_returns_after_the_epoch(front, workers, arguments):
    gc.collect()
    before, most, size = pinned_bytes(), 0, 9 * MIB  # a batch of two is rounded up to 32 MiB
    more = {"persistent_workers": bool(workers), "memory_budget": 160 * MIB, "prefetch_batches": 11}
    loader = DataLoader(Samples(Filled(size)), 2, num_workers=workers, mode=front, **more, **arguments)
    for batch in loader:
        torch.cuda._sleep(CYCLES)
        torch.cuda.synchronize()
        most = max(most, pinned_bytes() - before)
        del batch
    assert (32 * MIB if workers or "pin_memory" in arguments else 0) <= most <= (160 + 32) * MIB
    assert pinned_bytes() <= before


def drawn_on_the_gpu(_):
    return torch.rand((), device="cuda").item()


@pytest.mark.always_spawned
@pytest.mark.parametrize("init", [None, torch.manual_seed])
def test_pooled_draws_on_the_gpu_do_not_depend_on_the_worker(init):
    def epoch(workers):
        arguments = {"num_workers": workers, "multiprocessing_context": "spawn", "generator": seeded()}
        arguments |= {"mode": "pooled", "worker_init_fn": init}
        return list(DataLoader(Samples(drawn_on_the_gpu), None, **arguments))

    expected = epoch(1)
    assert epoch(2) == expected and len(set(expected)) == 22


def row_of_a_large_tensor(index):
    return torch.full((1024, 1024), float(index), device="cuda")[0]


def test_a_spawned_worker_sends_only_the_row_of_a_cuda_tensor():
    rows = list(
        DataLoader(Samples(row_of_a_large_tensor), None, num_workers=1, multiprocessing_context="spawn")
    )
    assert [row[0].item() for row in rows] == list(range(len(rows)))
    assert all(row.is_cuda and row.untyped_storage().nbytes() == 4096 for row in rows)


def expanded(samples):
    return torch.tensor(samples).unsqueeze(1).expand(-1, MIB)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_batch_that_expand_has_made_arrives(workers):
    loader = DataLoader(range(22), 2, num_workers=workers, collate_fn=expanded, device="cuda")
    assert_every_value_was_right([extremes(batch) for batch in loader])


@pytest.mark.parametrize("workers", [0, 2])
def test_a_cuda_generator_that_the_dataset_holds_is_left_alone(workers):
    dataset = Samples(int)
    dataset.generator = torch.Generator("cuda").manual_seed(7)
    state = dataset.generator.get_state()
    assert list(DataLoader(dataset, None, num_workers=workers, mode="pooled")) == list(range(22))
    assert torch.equal(dataset.generator.get_state(), state)


def test_the_end_of_an_epoch_leaves_the_pinned_blocks_of_a_loader_in_mid_epoch(load):
    training = iter(load("torch", pin_memory=True))
    for _ in range(6):
        next(training)
    freed = torch.cuda.host_memory_stats()["num_host_free"]
    assert len(list(DataLoader(range(4), num_workers=2, pin_memory=True))) == 4
    assert torch.cuda.host_memory_stats()["num_host_free"] == freed
    assert sum(1 for _ in training) == 5
    assert torch.cuda.host_memory_stats()["num_host_free"] > freed
