"""The benchmark measures what it says it does. No test here asserts a speed."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))  # benchmarks/ is not installed

from benchmarks import comparison  # noqa: E402
from benchmarks.__main__ import main  # noqa: E402
from benchmarks.consumer import read_epochs  # noqa: E402
from benchmarks.measure import RunFailed, measure  # noqa: E402
from benchmarks.photo import write_jpeg  # noqa: E402
from benchmarks.records import Epoch, Figures, Timeline, figures_of, median_of  # noqa: E402
from benchmarks.targets import TARGETS, judge  # noqa: E402
from benchmarks.workloads import WORKLOADS  # noqa: E402

MIB = 2**20
PEER = Figures(
    samples_per_s=100, wait_share=0.3, wait_p95_ms=200, peak_mib=300, idle_mib=200, epoch_peaks_mib=[250, 300]
)

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc/meminfo")


@pytest.mark.parametrize(
    ("name", "size"),
    [
        ("images", 3 * 224 * 224 * 4),
        ("jpeg", 3 * 224 * 224 * 4),
        ("tokens", 2 * 128 * 8),
        ("skewed", 3 * 64 * 64 * 4),
        ("segmentation", 256 * 256 * (3 * 4 + 8)),
        ("clips", 12 * 3 * 224 * 224),
        ("lidar", 16384 * 4 * 4),
    ],
)
def test_a_sample_has_its_index_and_its_stated_size(name, size, tmp_path):
    workload = WORKLOADS[name]
    if workload.needs_photo:
        Image.effect_noise((90, 200), 40).save(tmp_path / "any.png")
        write_jpeg(tmp_path / "any.png", tmp_path / "photo.jpg")
        workload = workload.with_photo(tmp_path / "photo.jpg")
    sample = workload[5]
    assert sample.pop("index") == 5
    assert sum(np.asarray(value).nbytes for value in sample.values()) == size


@pytest.mark.parametrize(
    ("indices", "message"),
    [([0, 1, 2], "lost 1 and repeated 0"), ([0, 1, 1, 3], "lost 1 and repeated 1")],
)
def test_a_loader_that_loses_or_repeats_an_item_fails(indices, message):
    with pytest.raises(RuntimeError, match=message):
        read_epochs([{"index": np.array(indices)}], replace(WORKLOADS["tokens"], items=4))


def test_times_leave_out_the_first_epoch_and_memory_is_a_rise():
    epochs = [Epoch(1, 5, [3.0], 0), Epoch(5, 7, [0.25], 0.25), Epoch(7, 9, [0.25], 0.25)]
    levels = [(0, 900), (0.9, 100), (2, 180), (6, 130), (8, 150), (9.9, 110), (11, 999)]
    readings = [(time, mib * MIB) for time, mib in levels]
    assert figures_of(Timeline(1, epochs, idle_at=10), readings, items=20) == Figures(
        samples_per_s=10,
        wait_share=0.25,
        wait_p95_ms=250,
        peak_mib=80,
        idle_mib=10,
        epoch_peaks_mib=[80, 30, 50],
    )


def test_one_wild_round_does_not_move_the_median():
    assert median_of([PEER, replace(PEER, peak_mib=9000, epoch_peaks_mib=[1, 9000]), PEER]) == PEER


def test_loaders_alternate_and_one_that_fails_has_no_figures(monkeypatch):
    order = []

    def record(loader, workload, timeout_s):
        order.append(loader)
        if len(order) == 4:
            raise RunFailed("exit status 1")
        return PEER

    monkeypatch.setattr(comparison, "measure", record)
    result = comparison.compare("tokens", WORKLOADS["tokens"], ["a", "b", "c"], rounds=3, timeout_s=1)
    assert "".join(order) == "abc" + "bca" + "ca"
    assert list(result.medians()) == ["a", "c"]


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: f"{target.workload} {target.label}")
def test_a_target_can_pass_miss_or_go_unmeasured(target):
    peers = {"torch": PEER, "stock": PEER}
    better = Figures(400, 0.01, 10, 30, 10, [30, 29, 28])
    worse = replace(PEER, samples_per_s=99)
    assert judge(target, {**peers, "ours": better}).outcome == "pass"
    assert judge(target, {**peers, "ours": worse}).outcome == "miss"
    assert judge(target, peers).outcome == "not measured"


@linux_only
def test_a_run_that_overstays_is_ended():
    with pytest.raises(RunFailed, match="--timeout"):
        measure("torch", WORKLOADS["clips"], timeout_s=0.05)


@linux_only
def test_an_unreadable_photograph_names_the_flag(tmp_path):
    with pytest.raises(SystemExit, match="--photo"):
        main(["--workloads", "jpeg", "--photo", str(tmp_path / "missing.jpg")])


@linux_only
def test_the_command_reports_every_loader(tmp_path):
    arguments = [
        "--workloads",
        "images",
        "--scale",
        "0.02",
        "--rounds",
        "1",
        "--service",
        "prefetch_batches=3",
    ]
    command = [sys.executable, "-m", "benchmarks", *arguments, "--json", tmp_path / "out.json"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    saved = json.loads((tmp_path / "out.json").read_text())
    images = saved["workloads"]["images"]
    assert images["settings"]["service_arguments"] == {"prefetch_batches": 3}
    for loader in ("torch", "stock", "ours"):
        assert f"| {loader} |" in result.stdout
        assert len(images["medians"][loader]["epoch_peaks_mib"]) == 2
    assert [target["outcome"] for target in saved["targets"]] in (["pass"], ["miss"])
