"""Each cause is planted and must be named, and no other. Its advice is then applied, and it must go."""

import collections
import functools
import itertools
import multiprocessing
import os
import random
import re
import signal
import sys
import textwrap
import threading
import time
from importlib import metadata

import numpy as np
import pytest
import torch
from diagnosed import Items, findings, goes_with_the_advised_number
from support import MIB, READS_STACKS, numbers
from torch.utils.data import DistributedSampler, IterableDataset

import torchdata_ext
from torchdata_ext import BlockShuffleSampler, DataLoader, VideoFrames, WorkerError, from_dataset, install
from torchdata_ext._engine.coordinator import stuck_watch
from torchdata_ext._plan import inline_watch
from torchdata_ext._report import stack_sampler
from torchdata_ext._system import resources
from torchdata_ext.monitor._questions import mishaps, periods

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="reads /proc"),
    pytest.mark.filterwarnings("ignore:.*(keeps growing|is replaced)"),
]
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def spin():
    while True:
        pass


@pytest.fixture(params=["idle", slow("crowded")])
def cores(request, nothing_is_left):
    count = 2 * resources.cpus() * (request.param == "crowded")
    others = [multiprocessing.get_context("fork").Process(target=spin) for _ in range(count)]
    for other in others:
        other.start()
    yield
    for other in others:
        other.kill()
        other.join()
        other.close()


@pytest.fixture(params=["DataLoader", "service"])
def front(request, make_loader):
    def make(dataset, batch_size=4, num_workers=2, **options):
        if request.param == "DataLoader":
            return DataLoader(dataset, batch_size, num_workers=num_workers, **options)
        pipe = from_dataset(dataset).sharding_filter().batch(batch_size).collate()
        return make_loader(pipe, num_workers=num_workers, **options)

    return make


def faults(loader, step_s=0.0, epochs=1):
    """The findings, without those of a step that has really waited, as it may on a busy machine."""
    found = findings(loader, step_s, epochs)
    if sum(row.wait_seconds for row in loader.stats().epochs) > 0.1:
        return {c: one for c, one in found.items() if c not in ("bottleneck", "idle-workers", "slow-start")}
    return found


def only(found, cause):
    """Forking many workers on crowded cores is slow, and the report is right to say so."""
    assert found.keys() - {"slow-start"} == {cause}, found
    return found[cause]


def code_of(finding):
    return textwrap.dedent(finding.change.partition("\n")[2])


def pasted(finding, **names):
    names |= {"torch": torch, "np": np, "random": random, "torchdata_ext": torchdata_ext}
    exec(code_of(finding), names)
    return names


def line_of(text):
    with open(__file__) as file:
        (number,) = (n for n, line in enumerate(file, 1) if line.rstrip().endswith(f"# {text}"))
    return f"{__file__}:{number}"


# ---- healthy jobs


class Healthy:
    """It has a bounded cache, a small table, a generator that it does not use, and it draws."""

    def __init__(self):
        self.recent, self.labels = collections.deque(maxlen=4), list(range(1000))
        self.split = np.random.default_rng(0).permutation(1000)
        self.rng = np.random.default_rng(0)

    def __len__(self):
        return 96

    def __getitem__(self, index):
        self.recent.append(sample := np.full(MIB, self.labels[index], np.uint8))
        return sample, random.random(), np.random.rand(), torch.rand(())


@pytest.mark.parametrize("workers", [0, 2])
def test_a_healthy_job_gets_no_finding(cores, front, workers):
    assert faults(loader := front(Healthy(), num_workers=workers), 0.01, epochs=2) == {}
    assert len(loader) == 24 and faults(loader) == {}


# ---- why the step waits


def test_the_blur_of_a_compose_is_named(cores, tmp_path, monkeypatch):
    transforms = pytest.importorskip("torchvision.transforms")
    from PIL import Image
    from torchvision.datasets import ImageFolder

    def diagnosed(*middle):
        steps = transforms.Compose([transforms.RandomHorizontalFlip(), transforms.ToTensor(), *middle])
        return findings(DataLoader(ImageFolder(tmp_path, steps), 2, num_workers=1), 0.02)

    monkeypatch.setattr(resources, "cpu_share", lambda: 1)
    (tmp_path / "cats").mkdir()
    for number in range(24):
        Image.new("RGB", (192, 192)).save(tmp_path / "cats" / f"{number}.bmp")
    resize = transforms.Resize(16)
    finding = only(diagnosed(transforms.GaussianBlur(61), resize), "bottleneck")
    assert finding.summary.startswith("The step waits for loading, which computes in GaussianBlur.")
    assert "apply it after any resize" in finding.change and not re.search("Cached|concurr", finding.change)
    assert "GaussianBlur" not in str(diagnosed(resize, transforms.GaussianBlur(5)))


class Jitter:
    def __call__(self, index):
        total = sum(number * number for number in range(40_000))  # computes in Python
        return np.ones(100_000).sum() * total  # which gives up the GIL


@pytest.mark.each_value_once
@pytest.mark.parametrize("workers", [0, 1])
@READS_STACKS
def test_a_line_of_python_is_named_and_not_the_next_call_of_numpy(cores, front, workers):
    finding = only(findings(front(Items(512, Jitter()), 16, num_workers=workers)), "bottleneck")
    assert "computes in Jitter." in finding.summary
    line = line_of("computes in Python")
    assert re.search(rf"Loading spent \d+% in Jitter \({line}, `total = sum", finding.evidence)
    assert "concurrency" not in finding.change


def fetch(index):
    time.sleep(0.02)  # waits for the network
    return index


@pytest.mark.parametrize("options", [{}, {"concurrency": 2}, {"num_workers": 0, "concurrency": 2}])
@READS_STACKS
def test_a_line_that_waits_is_named(cores, options):
    finding = only(findings(DataLoader(Items(64, fetch), 4, **{"num_workers": 1, **options})), "bottleneck")
    assert "mostly waits in fetch" in finding.summary and line_of("waits for the network") in finding.evidence


def in_threads(index):
    """As a decoder does: the work is on threads that last for one sample."""
    threads = [threading.Thread(target=np.sort, args=(np.random.rand(200_000),)) for _ in range(6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return index


def in_a_child(index):
    return os.system("i=0; while [ $i -lt 20000 ]; do i=$((i+1)); done")


@pytest.mark.parametrize("load", [in_threads, slow(in_a_child)])
def test_work_that_threads_or_children_do_is_computing(cores, load):
    finding = only(findings(DataLoader(Items(32, load), num_workers=4)), "bottleneck")
    assert "which computes" in finding.summary and "concurrency" not in finding.change


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 2, 8])
def test_opencv_on_equal_videos_computes(cores, tmp_path, workers):
    cv2, videos = pytest.importorskip("cv2"), pytest.importorskip("videos")
    path = str(videos.encode(tmp_path / "video.mp4", frames=30, size=(480, 640)))

    def decode(index):
        capture = cv2.VideoCapture(path, cv2.CAP_FFMPEG, [cv2.CAP_PROP_N_THREADS, 8])
        return sum(1 for _ in iter(capture.grab, False))

    finding = only(findings(DataLoader(Items(64, decode), 2, num_workers=workers)), "bottleneck")
    assert "which computes in decode" in finding.summary
    assert not re.search("concurrency|slow batches|slow samples", str(finding))


def test_a_stall_at_every_tenth_step_is_explained(cores):
    def diagnosed(workers):
        together = multiprocessing.Barrier(workers)  # as they do by chance, unless they are paced

        def load(index):
            if index // workers < 60 // workers:
                together.wait()
            return time.sleep(0.25) or index

        return findings(DataLoader(Items(60, load), num_workers=workers), 0.012)

    finding = only(found := diagnosed(10), "bottleneck")
    assert "every 10 steps, which is the number of workers" in finding.summary
    assert "all finish together" in finding.evidence
    assert goes_with_the_advised_number(found, "bottleneck", diagnosed)


@pytest.mark.parametrize("seed", range(20))
def test_a_period_is_found_in_noisy_waits_and_none_in_random_ones(seed):
    draws = np.random.default_rng(seed)
    period, noise = int(draws.integers(2, 20)), draws.exponential(0.01, 200)
    stalls = (np.arange(200) % period == 1) * draws.uniform(0.2, 0.5, 200)
    stalls[draws.integers(200)] += 3
    assert periods.period_of(list(noise + stalls)) == period
    assert periods.period_of(list(noise + draws.permutation(stalls))) is None
    assert periods.period_of([0.1] * 50) is None and periods.period_of([0.0] * 50) is None


def test_slow_batches_are_blamed_only_if_they_were_measured(cores):
    def diagnosed(slow_s=0.08, **options):
        dataset = Items(256, lambda index: time.sleep(slow_s if index % 36 < 4 else 0.001) or index)
        return findings(DataLoader(dataset, 4, num_workers=8, **options), 0.012)

    finding = only(diagnosed(prefetch_factor=None), "idle-workers")
    assert "a few slow batches" in finding.summary
    assert "declares that a sample depends only on its index" in finding.change
    assert finding.change.startswith("Make the slow samples cheaper.")  # a pool alone only shortens the waits
    assert "slow batches" not in str(diagnosed(0.001, mode=re.search(r"mode='(\w+)'", finding.change)[1]))


def test_cores_that_are_used_up_get_an_executor_and_it_gets_enough_calls(monkeypatch):
    from concurrent.futures import ProcessPoolExecutor

    monkeypatch.setattr(resources, "cpu_share", lambda: 1)
    change = findings(DataLoader(Items(120, Jitter()), 12, num_workers=1), 0.005)["bottleneck"].change
    assert re.search(r"pass executor= and num_workers=\d+", change) and "declares" in change

    def diagnosed(calls):
        with ProcessPoolExecutor(calls) as executor:
            return findings(DataLoader(Items(24, fetch), 2, num_workers=calls, executor=executor), 0.025)

    found = diagnosed(1)
    assert only(found, "bottleneck").summary == "The step waits for the executor."
    assert goes_with_the_advised_number(found, "bottleneck", diagnosed)


@pytest.mark.parametrize("workers", [0, 1])
def test_frames_are_told_to_come_in_blocks_and_a_window_to_fit_the_decoders(tmp_path, workers):
    videos = pytest.importorskip("videos")
    paths = videos.copies(videos.encode(tmp_path / "video.mp4", frames=24), 8)
    frames = VideoFrames(paths, max_open=2)

    def diagnosed(**order):
        return findings(DataLoader(frames, 8, num_workers=workers, **order))

    change = only(diagnosed(shuffle=True), "video-order").change
    sampler = eval(
        re.search(r"sampler=(.*?\))", change)[1], {"torchdata_ext": torchdata_ext, "dataset": frames}
    )
    assert sampler.ordered and "video-order" not in diagnosed(sampler=sampler)
    finding = only(diagnosed(sampler=BlockShuffleSampler(frames, 60, 8, ordered=True)), "video-order")
    assert (
        "window of 8 exceeds VideoFrames' max_open of 2" in finding.summary and "window=2" in finding.change
    )


# ---- what is stuck, and what has died


@pytest.fixture
def impatient(monkeypatch):
    for module, names in [
        (stuck_watch, {"_EVERY_S": 0.05, "_NOTED_S": 0.2, "_SIGNALLED_S": 1.0}),
        (stack_sampler, {"_SLOW_S": 0.05}),
        (inline_watch, {"_STUCK_S": 0.2}),
        (mishaps, {"_STUCK_S": 0.3, "_STUCK_AT_START_S": 0.5}),
    ]:
        for name, value in names.items():
            monkeypatch.setattr(module, name, value)
    monkeypatch.setattr("torchdata_ext._engine.coordinator.teardown.STOP_GRACE_S", 0.1)


def without_its_item(dataset, finding):
    text = " ".join(str(finding).split())
    assert re.search("take (it|the item) out of the dataset", text)
    named = int(re.search(r"while loading item (\d+)", text)[1])
    return torch.utils.data.Subset(dataset, [index for index in range(len(dataset)) if index != named])


def blocks(stuck, index):
    while index == stuck:
        time.sleep(0.5)  # blocks
    return index


def holds_the_gil(stuck, index):
    return index if index != stuck else re.match(r"(a+)+$", "a" * 60 + "b")  # never ends


@pytest.mark.each_value_once
@pytest.mark.parametrize(
    ("load", "stuck", "options"),
    [
        (blocks, 137, {}),
        (blocks, 0, {}),
        (blocks, 137, {"num_workers": 0}),
        slow(blocks, 137, {"mode": "pooled"}),
        slow(holds_the_gil, 137, {}),
    ],
)
@READS_STACKS
def test_a_blocked_item_is_named_while_it_blocks_and_after_ctrl_c(impatient, front, load, stuck, options):
    line, seen = line_of("blocks" if load is blocks else "never ends"), []
    loader = front(dataset := Items(200, functools.partial(load, stuck)), **options)

    def watch():
        deadline = time.monotonic() + 20
        while time.monotonic() < deadline and not any(line in finding.summary for finding in seen):
            time.sleep(0.05)
            seen[:] = loader.diagnose() if loader.stats().epochs else ()
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    (watcher := threading.Thread(target=watch)).start()
    with pytest.raises(KeyboardInterrupt):
        list(loader)
    watcher.join()
    for (finding,) in (seen, loader.diagnose()):
        assert finding.cause == "stuck" and line in finding.summary
        assert re.search(rf"is stuck while loading item {stuck}\b", finding.summary)
    assert faults(front(without_its_item(dataset, finding), **options)) == {}


def test_an_item_that_came_at_last_is_named_but_not_one_as_slow_as_the_rest(impatient):
    def diagnosed(count, seconds):
        return findings(DataLoader(Items(count, lambda n: time.sleep(seconds(n)) or n), num_workers=1))

    finding = only(diagnosed(40, lambda index: 1.0 * (index == 7)), "stuck")
    assert "was held up while loading item 7" in finding.summary
    assert "stuck" not in diagnosed(3, lambda index: 0.5)


@pytest.mark.parametrize("ends", [True, False])
def test_deaths_are_named(cores, front, tmp_path, ends):
    def load(index):
        if index % 10 == 9 and (ends or index == 9) and not (tmp_path / str(index)).exists():
            (tmp_path / str(index)).touch()
            os.abort()  # crashes
        return index

    loader = front(Items(40, load), max_restarts=3)
    if ends:
        with pytest.raises(WorkerError):
            list(loader)
    finding = only(faults(loader, epochs=not ends), "deaths")
    assert finding.summary.startswith("4 workers have died" if ends else "A worker has died")
    assert "SIGABRT while loading item 9 " in finding.evidence and line_of("crashes") in finding.evidence
    assert ("ended the epoch" in finding.evidence) == ends
    assert faults(loader) == {}


def test_deaths_before_any_batch_are_reported_and_go_with_their_item():
    dataset = Items(4, lambda index: index or os.abort())
    with install() as installed, pytest.raises(WorkerError):
        list(torch.utils.data.DataLoader(dataset, num_workers=1))
    assert "2 workers have died" in installed.report()
    assert faults(DataLoader(without_its_item(dataset, installed.report()), num_workers=1)) == {}


# ---- what grows, and what is copied

DECODED = {}


class Decoder:
    shared = []  # noqa: RUF012

    def __init__(self, keep):
        self.already_decoded, self.keep, self.table = [], keep, np.ones(24 * MIB, np.uint8)
        self.cached = functools.lru_cache(None)(lambda index: np.ones(2 * MIB, np.uint8))

    def __len__(self):
        return 64

    def __getitem__(self, index):
        self.keep(self, index, np.ones(2 * MIB, np.uint8))
        return index


KEEPERS = {
    "Decoder.already_decoded": lambda self, index, sample: self.already_decoded.append({"image": sample}),
    "DECODED": lambda self, index, sample: DECODED.setdefault(index, torch.from_numpy(sample)),
    "Decoder.shared": lambda self, index, sample: self.shared.append(sample.tobytes()),
    "Decoder.cached": lambda self, index, sample: self.cached(index),
}


@pytest.mark.each_value_once
@pytest.mark.parametrize("name", KEEPERS)
def test_what_grows_in_a_worker_is_named(front, name):
    finding = only(faults(front(Decoder(KEEPERS[name]), 2, num_workers=1)), "growth")
    assert finding.summary == f"{name} grows in the workers." and "table" not in finding.evidence


@pytest.mark.parametrize("workers", [0, 1])
def test_a_list_that_grows_is_given_a_limit(cores, workers):
    dataset = Decoder(KEEPERS["Decoder.already_decoded"])
    finding = only(
        faults(DataLoader(dataset, 2, num_workers=workers), 0.005), "growth" if workers else "training-growth"
    )
    assert finding.summary.startswith("Decoder.already_decoded grows")
    dataset.already_decoded = eval(re.search(r"collections.deque\(.*?\)", finding.change)[0])
    assert faults(DataLoader(dataset, 1, num_workers=workers), 0.002) == {}


def test_growth_is_named_while_the_epoch_runs():
    dataset = Decoder(lambda self, index, sample: self.already_decoded.append(sample) or time.sleep(0.02))
    loader = DataLoader(dataset, num_workers=1)
    assert any("Decoder.already_decoded grows" in str(loader.diagnose()) for _ in loader)


def decode_and_keep(index):
    return len(DECODED.setdefault(index, np.ones(2 * MIB, np.uint8)))


def test_growth_is_named_under_the_service_of_stock():
    from torchdata.dataloader2 import DataLoader2, MultiProcessingReadingService

    pipe = numbers(40).sharding_filter().map(decode_and_keep)
    with install() as installed, DataLoader2(pipe.batch(4), None, MultiProcessingReadingService(1)) as loader:
        assert len(list(loader)) == 10
    assert "DECODED grows in the workers" in installed.report()


def test_growth_that_no_object_shows_is_not_given_a_name():
    import ctypes

    def leak(self, index, sample):
        malloc = ctypes.CDLL(None).malloc
        malloc.restype = ctypes.c_void_p
        ctypes.memset(malloc(2 * MIB), 1, 2 * MIB)

    finding = only(faults(DataLoader(Decoder(leak), 2, num_workers=1)), "growth")
    assert finding.summary == "A worker grows." and "not known" in finding.evidence


def test_batches_that_the_loop_keeps_are_named(cores, front):
    def diagnosed(keep):
        loader, outputs = front(Items(64, lambda index: np.ones(MIB, np.uint8))), []
        for batch in itertools.chain(loader, loader):
            outputs.append(keep(batch))
            time.sleep(0.005)
        return faults(loader, epochs=0)

    finding = only(diagnosed(lambda batch: batch), "kept-batches")
    assert "in outputs (a variable of diagnosed() in test_findings.py)" in finding.summary
    assert "128.0 MiB" in finding.evidence and ".clone()" in finding.change
    assert diagnosed(lambda batch: batch[0, :8].clone()) == {}


class Detection:
    def __init__(self):
        self.unread = [{"id": 1000 + n, "box": [0.5 * n] * 4} for n in range(60_000)]
        self.annotations = [{"id": 1000 + n, "name": f"{n:0400}"} for n in range(100_000)]

    def __len__(self):
        return 100

    def __getitem__(self, index):
        time.sleep(0.005)
        return sum(len(self.annotations[n]["name"]) for n in range(index % 20, 100_000, 20))


def test_the_attribute_that_workers_copy_is_named_first(cores, front):
    dataset = Detection()
    first, *others = findings(front(dataset)).values()
    assert first.summary == "Detection.annotations is copied into each worker."
    assert "100,000 items" in first.evidence and "unread" not in first.evidence
    assert [other.cause for other in others] == ["bottleneck"]
    pasted(first, self=dataset)
    assert faults(front(dataset)) == {}


@pytest.mark.slow
def test_a_spawned_worker_has_copied_all_of_a_dataset():
    found = faults(DataLoader(Detection(), 4, num_workers=1, multiprocessing_context="spawn"))
    assert "Detection.unread" in only(found, "copy-on-read").evidence


# ---- data that is wrong under torch too


class Noisy:
    def __init__(self, generator, draw):
        self.noise_rng, self.draw = generator, draw

    def __len__(self):
        return 16

    def __getitem__(self, index):
        return self.draw(self.noise_rng, index)


@pytest.mark.parametrize(
    ("make", "draw"),
    [
        (np.random.default_rng, lambda rng, index: rng.normal(size=index + 1)[0]),
        (np.random.RandomState, lambda rng, _: rng.rand()),
        (np.random.RandomState, lambda rng, _: rng.rand(300_000)[0]),
        (random.Random, lambda rng, index: rng.choices(range(2**30), k=400 * index + 1)[0]),
        (torch.Generator().manual_seed, lambda rng, _: torch.rand((), generator=rng)),
    ],
)
def test_a_generator_that_all_workers_have_alike(make, draw):
    dataset = torch.utils.data.Subset(Noisy(make(0), draw), range(16))
    finding = only(faults(DataLoader(dataset, 2, num_workers=2)), "same-draws")
    assert "Noisy.noise_rng" in finding.summary
    loader = DataLoader(dataset, 2, num_workers=2, worker_init_fn=pasted(finding)["seed_worker"])
    assert len(set(torch.cat(list(loader)).tolist())) == 16 and faults(loader) == {}
    assert faults(DataLoader(dataset, 2, num_workers=2, mode="pooled")) == {}
    assert faults(DataLoader(dataset, 2, num_workers=1)) == {}


def test_a_generator_under_the_service_is_replaced_by_rng(make_loader):
    def diagnosed(draw):
        return faults(make_loader(from_dataset(Noisy(random.Random(0), draw)).sharding_filter().batch(2)))

    assert "torchdata_ext.rng()" in only(diagnosed(lambda rng, _: rng.random()), "same-draws").change
    assert diagnosed(lambda *_: torchdata_ext.rng().random()) == {}


def test_a_global_generator_that_worker_init_fn_seeds_alike():
    def diagnosed(seed_worker):
        return faults(
            DataLoader(Items(8, lambda _: np.random.rand()), num_workers=2, worker_init_fn=seed_worker)
        )

    finding = only(diagnosed(lambda _: np.random.seed(0)), "same-draws")
    assert "NumPy's global generator" in finding.summary and diagnosed(pasted(finding)["seed_worker"]) == {}


def test_generators_that_are_seeded_for_each_sample_are_left_alone():
    def draw(all_three, index):
        torchs, *twisters = all_three
        drawn = [rng.seed(index) or rng.random() for rng in twisters]
        return drawn, torch.rand((), generator=torchs.manual_seed(index))

    dataset = Noisy([torch.Generator(), random.Random(0), np.random.RandomState(0)], draw)
    assert faults(DataLoader(dataset, 2, num_workers=2)) == {}


class Rows(IterableDataset):
    def __init__(self, share="", length=24, row=int):
        self.share, self.length, self.row, self.rng = share, length, row, random.Random(0)

    def __len__(self):
        return self.length

    def __iter__(self):
        names = {"items": self.rng.sample(range(24), 24), "torch": torch, "itertools": itertools}
        exec(self.share, names)
        yield from map(self.row, names["items"])


def test_a_stream_that_each_worker_repeats():
    finding = only(faults(DataLoader(Rows(), 4, num_workers=2)), "repeated-stream")
    loader = DataLoader(Rows(share := code_of(finding)), 4, num_workers=2)
    assert sorted(torch.cat(list(loader)).tolist()) == list(range(24)) and faults(loader) == {}
    assert faults(DataLoader(Rows(share, row=lambda _: 0), 4, num_workers=2)) == {}
    noisy = DataLoader(Rows(row=lambda _: random.random()), 4, num_workers=2)
    assert len(noisy) == 6 and "len(loader) is 6" in only(faults(noisy), "repeated-stream").evidence


def test_fewer_batches_than_len():
    class Batches(list):
        def __len__(self):
            return super().__len__() + 1

    for length, causes in ((40, ["short-epoch"]), (24, [])):
        assert len(loader := DataLoader(Rows(length=length), 4)) and list(faults(loader)) == causes
    with install() as installed:
        loader = torch.utils.data.DataLoader(range(4), batch_sampler=Batches([[0, 1], [2, 3]]))
        assert sum(1 for _ in loader) == 2 and "No findings" in installed.report()  # nobody has asked
        assert len(loader) == 3 and sum(1 for _ in loader) == 2
    assert "ended after 2 batches, and len(loader) was 3" in installed.report()


@pytest.mark.parametrize("workers", [0, 2])
def test_a_sampler_whose_set_epoch_is_never_called(workers):
    def make(**options):
        dataset = Items(32, lambda index: (index, random.random()))
        return DataLoader(
            dataset, 4, sampler=DistributedSampler(dataset, 1, 0, **options), num_workers=workers
        )

    finding = only(faults(loader := make(), epochs=2), "repeated-epochs")
    pasted(finding, loader=loader, epoch=2)
    assert "DistributedSampler shuffles" in finding.summary and faults(loader) == {}
    assert faults(make(shuffle=False), epochs=2) == {}


def test_a_shuffle_that_is_seeded_alike_before_each_epoch(make_loader):
    def repeated(loader, seed):
        for _ in range(2):
            seed(0)
            found = faults(loader)
        return only(found, "repeated-epochs")

    loader = DataLoader(range(32), 4, True)
    assert repeated(loader, torch.manual_seed).change.startswith("Seed once") and faults(loader) == {}
    graph = make_loader(numbers(32).shuffle().sharding_filter().batch(4))
    pasted(repeated(graph, graph.seed), loader=graph, epoch=2)
    assert faults(graph) == {}


@pytest.mark.torchdata_makes_cycles
@pytest.mark.filterwarnings("ignore:Please use `InProcessReadingService`")
@pytest.mark.skipif(metadata.version("torchdata").startswith(("0.6.", "0.7.")), reason="its epochs differ")
@pytest.mark.parametrize("workers", [0, 1])
def test_stock_that_nobody_seeds_is_told_to_seed_each_epoch(workers):
    from torchdata.dataloader2 import DataLoader2, MultiProcessingReadingService

    pipe, service = numbers(32).shuffle().sharding_filter().batch(4), MultiProcessingReadingService(workers)
    with install() as installed, DataLoader2(pipe, None, service) as loader:
        first = list(loader)
        assert list(loader) == first and "The epochs repeat" in installed.report()
        exec(re.search(r"(?m)^ +(loader\..*)$", installed.report())[1], {"loader": loader, "epoch": 2})
        assert list(loader) != first and "The epochs repeat" not in installed.report()


class Curriculum:
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 16

    def __getitem__(self, index):
        return index + 100 * self.epoch


def test_the_two_faults_that_mode_torch_keeps_are_named(tmp_path):
    def epochs(**options):
        loader = DataLoader(
            dataset := Curriculum(), 2, num_workers=2, **{"persistent_workers": True, **options}
        )
        for epoch in range(2):
            dataset.set_epoch(epoch)
            found = faults(loader)
        return found

    assert "persistent_workers=False" in only(epochs(mode="torch"), "repeated-epochs").change
    assert epochs(mode="torch", persistent_workers=False) == epochs() == {}
    (tmp_path / "archive").write_bytes(bytes(range(64)))
    with open(tmp_path / "archive", "rb", buffering=0) as archive:
        dataset = Items(16, lambda index: archive.seek(index + 1))
        assert faults(DataLoader(dataset, num_workers=2)) == {}
        assert (
            "archive" in only(faults(DataLoader(dataset, num_workers=2, mode="torch")), "shared-file").summary
        )


def test_findings_are_sorted_by_their_cost_and_names_stay_text():
    evil = type("Noisy\x1b[2J", (Noisy,), {})(
        random.Random(0), lambda rng, _: time.sleep(0.04) or rng.random()
    )
    found = findings(DataLoader(evil, num_workers=2))
    assert list(found) == ["same-draws", "bottleneck"] and "\x1b" not in "".join(map(str, found.values()))
