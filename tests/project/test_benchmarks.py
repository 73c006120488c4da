"""The benchmark measures what it says it does. No test here asserts a speed."""

import json
import subprocess
import sys
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from torchdata_ext import DataLoader, from_dataset

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT))  # benchmarks/ is not installed

from benchmarks import comparison, peer_settings, real, remote_store, scaling  # noqa: E402
from benchmarks.__main__ import main  # noqa: E402
from benchmarks.consumer import read_epoch  # noqa: E402
from benchmarks.loaders import LOADERS, PEERS, obstacle  # noqa: E402
from benchmarks.measure import RunFailed, ready  # noqa: E402
from benchmarks.photo import as_jpeg  # noqa: E402
from benchmarks.pipelines import PIPELINES  # noqa: E402
from benchmarks.records import Epoch, Figures, Timeline, figures_of, median_of  # noqa: E402
from benchmarks.targets import BEST_PEER, TARGETS, judge  # noqa: E402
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
        workload = workload.with_photo(as_jpeg(tmp_path / "any.png"))
    sample = workload[5]
    assert sample.pop("index") == 5
    assert sum(np.asarray(value).nbytes for value in sample.values()) == size


@pytest.mark.parametrize(
    ("indices", "message"),
    [([0, 1, 2], "lost 1 and repeated 0"), ([0, 1, 1, 3], "lost 1 and repeated 1")],
)
def test_a_loader_that_loses_or_repeats_an_item_fails(indices, message):
    with pytest.raises(RuntimeError, match=message):
        read_epoch([{"index": np.array(indices)}], replace(WORKLOADS["tokens"], items=4))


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


def test_text_is_padded_to_the_longest_of_its_batch():
    workload = WORKLOADS["text"]
    samples = [workload[index] for index in (0, 5, 9)]
    batch, lengths = workload.collate(samples), [len(sample["tokens"]) for sample in samples]
    assert len(set(lengths)) == 3
    assert batch["tokens"].shape == (3, max(lengths))
    assert (batch["mask"].sum(1).tolist(), batch["index"].tolist()) == (lengths, [0, 5, 9])


def test_the_shards_hold_every_item_once(tmp_path):
    workload = WORKLOADS["shards"].scaled(0.01).with_shards(tmp_path)
    samples = [sample for path in workload.paths for sample in workload.load(path)]
    assert sorted(sample["index"] for sample in samples) == list(range(workload.items))
    assert all((sample["image"] == sample["index"]).all() for sample in samples)


@pytest.mark.parametrize("target", TARGETS, ids=lambda t: f"{t.workload} {t.label} {t.loader} {t.peer}")
def test_a_target_can_pass_miss_or_go_unmeasured(target):
    others = {name: PEER for name in LOADERS if name != target.loader}
    better = Figures(700, 0.01, 10, 30, 10, [30, 29, 28])
    worse = replace(PEER, samples_per_s=89, peak_mib=331)
    assert judge(target, {**others, target.loader: better}).outcome == "pass"
    assert judge(target, {**others, target.loader: worse}).outcome == "miss"
    assert judge(target, others).outcome == "not measured"


def test_the_best_peer_is_the_fastest_that_ran_and_the_missing_are_named():
    target = next(target for target in TARGETS if target.peer == BEST_PEER)
    speeds = {"torch": 100, "spdl": 200, "grain": 150, "ours": 700, "dataloader": 900}
    verdict = judge(target, {name: replace(PEER, samples_per_s=speed) for name, speed in speeds.items()})
    assert verdict.value == 3.5
    assert "(spdl; without tuned, stock, nodes, batchgenerators)" in verdict.target


@pytest.mark.parametrize(
    ("rates", "chosen"),
    [
        ({"": 100, "deep": 105}, ""),
        ({"": 100, "deep": 120, "numpy": 130}, "numpy"),
        ({"deep": 1}, "deep"),
        ({}, ""),
    ],
)
def test_a_peer_gets_another_setting_only_if_that_is_clearly_faster(rates, chosen):
    assert peer_settings.choose(rates) == chosen


def test_every_saved_setting_is_one_that_its_peer_has():
    chosen = [pair for name in WORKLOADS for pair in peer_settings.saved(name).items()]
    assert chosen and all(setting in LOADERS[peer].settings for peer, setting in chosen)


@pytest.fixture
def bench(monkeypatch, tmp_path):
    """The command with a saved result, and runs that only note their order. Returns the status and that."""
    order = []

    def measure(name):
        order.append(name)
        if name == "stock" and order.count(name) == 2:
            raise RunFailed("exit status 1")
        return PEER

    def at_once(names, workload, timeout_s):
        return nullcontext({name: SimpleNamespace(measure=partial(measure, name)) for name in names})

    def run(arguments):
        order.clear()
        return main([*arguments.split(), "--json", str(tmp_path / "saved.json")]), " ".join(order)

    monkeypatch.setattr(comparison, "ready", at_once)
    return run


@linux_only
def test_loaders_alternate_and_one_that_fails_has_no_figures(bench, capsys):
    status, order = bench("--workloads tokens --loaders torch stock ours")
    assert (status, order) == (1, "torch stock ours stock ours torch ours torch")
    output = capsys.readouterr().out
    assert "**stock failed**: exit status 1" in output
    assert "| stock |" not in output


@linux_only
def test_a_saved_result_is_topped_up(bench, tmp_path, capsys):
    both = "--loaders torch ours"
    assert bench(f"--workloads tokens --rounds 1 {both}") == (0, "torch ours")
    assert bench(f"--workloads tokens --rounds 1 {both}") == (0, "")
    assert bench(f"--workloads tokens lidar --rounds 2 {both}") == (0, "torch ours ours torch ours torch")
    assert bench(f"--workloads lidar --rounds 2 {both} --discard ours") == (0, "ours ours")
    capsys.readouterr()
    assert bench(f"--rounds 0 --table {tmp_path}/table.md --chart {tmp_path}/chart.png") == (0, "")
    table = (tmp_path / "table.md").read_text()
    assert capsys.readouterr().out.startswith(f"{table}\n## Targets")
    assert (table.count("| ours | 100 (1.00x) |"), table.count("250 / 300 | 2 |")) == (2, 4)
    with Image.open(tmp_path / "chart.png") as chart:
        assert chart.format == "PNG"


@linux_only
@pytest.mark.parametrize("change", ["--scale 0.5", "--service mode=replicas"])
def test_figures_of_other_settings_are_not_mixed_in(bench, change):
    bench("--workloads tokens --rounds 1 --loaders ours")
    with pytest.raises(SystemExit, match=r"was measured with .* another file"):
        bench(f"--workloads tokens --loaders ours {change}")


@linux_only
def test_a_file_that_holds_no_results_is_left_alone(bench, tmp_path):
    (tmp_path / "saved.json").write_text("[1]")
    with pytest.raises(SystemExit, match="holds no results"):
        bench("--workloads tokens")
    assert (tmp_path / "saved.json").read_text() == "[1]"


@linux_only
def test_peers_run_on_the_speed_workloads_and_one_that_is_missing_is_shown(
    bench, monkeypatch, tmp_path, capsys
):
    for name in ("nodes", "spdl", "grain", "batchgenerators"):
        monkeypatch.setitem(LOADERS, name, LOADERS[name]._replace(folder=tmp_path))
    assert bench("--workloads skewed --rounds 1") == (0, "torch tuned stock ours dataloader torchmode")
    assert bench("--workloads lidar --rounds 1") == (0, "torch stock ours dataloader torchmode")
    assert capsys.readouterr().out.split("## `skewed`")[-1].count("cannot run**: it is not installed") == 4


@linux_only
def test_a_run_that_overstays_is_ended():
    with (
        ready(["torch"], WORKLOADS["clips"], timeout_s=0.05) as runs,
        pytest.raises(RunFailed, match="--timeout"),
    ):
        runs["torch"].measure()


@linux_only
def test_an_unreadable_photograph_names_the_flag(tmp_path):
    with pytest.raises(SystemExit, match="--photo"):
        main(["--workloads", "jpeg", "--photo", str(tmp_path / "missing.jpg")])


@linux_only
@pytest.mark.timeout(300)
@pytest.mark.slow
def test_the_command_reports_every_loader_that_is_installed(tmp_path):
    # Three batches for two workers, so that an epoch ends in the middle of their round.
    arguments = "--workloads tokens --scale 0.0015 --rounds 1 --service prefetch_batches=3"
    command = [sys.executable, "-m", "benchmarks", *arguments.split(), "--json", tmp_path / "out.json"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    tokens = json.loads((tmp_path / "out.json").read_text())["comparisons"]["tokens"]
    assert (tokens["settings"]["items"], tokens["settings"]["service_arguments"]) == (
        96,
        {"prefetch_batches": 3},
    )
    assert set(tokens["medians"]) == set(LOADERS) - {
        name for name in PEERS if obstacle(name, WORKLOADS["tokens"])
    }
    for loader, figures in tokens["medians"].items():
        assert f"| {loader} |" in result.stdout
        assert len(figures["epoch_peaks_mib"]) == 2


@linux_only
def test_scaling_has_a_row_for_every_case(capsys):
    scaling.main(["--loaders", "ours", "--workers", "2", "3", "--scale", "0.01"])
    rows = [
        line.split(" | ")[1] for line in capsys.readouterr().out.splitlines() if line.startswith("| ours")
    ]
    assert rows == [
        "2 workers, 256 items",
        "3 workers, 256 items",
        "2 workers, 2,560 items",
        "step of 8 ms",
        "step of 40 ms",
    ]


@pytest.mark.parametrize("name", PIPELINES)
def test_each_real_pipeline_runs_through_every_front(tmp_path, name):
    pipeline = PIPELINES[name]
    for library in {"imagefolder": ["torchvision"], "albumentations": [name], "arrow_text": ["datasets"]}.get(
        name, []
    ):
        pytest.importorskip(library)
    seconds, *ratios = real._ratios(pipeline, pipeline.make(12, tmp_path), real._FRONTS, rounds=1)
    assert seconds > 0 and len(ratios) == 3 and min(ratios) > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("twelve_frames --videos 2 --rounds 1", "ms of CPU time to read a video"),
        ("memory --videos 9 --epochs 2 --small", "MiB after epoch 1"),
    ],
)
def test_the_whole_video_benchmarks_run(arguments, expected):
    pytest.importorskip("av")
    command = [sys.executable, "-m", *f"benchmarks.video.{arguments}".split()]
    assert expected in subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True).stdout


@pytest.mark.parametrize("load", [remote_store.get, remote_store.get_async])
def test_the_remote_store_serves_every_item_over_http(load):
    with remote_store.server() as port:
        keys = from_dataset(range(128)).sharding_filter()
        batches = list(DataLoader(keys.map(partial(load, port)), 32, num_workers=1, concurrency=64))
    rows = np.concatenate([batch["data"] for batch in batches])
    assert rows.shape == (128, 4000) and (rows == np.arange(128)[:, None]).all()


@pytest.mark.slow
@linux_only
def test_the_concurrency_benchmark_runs():
    command = [
        sys.executable,
        "-m",
        "benchmarks.concurrency",
        "http",
        "--scale",
        "0.02",
        "--only",
        "no workers",
    ]
    output = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True).stdout
    assert "| Ours, threads, no workers |" in output and "| Ours, coroutines, no workers |" in output
