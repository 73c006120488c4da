"""The benchmarks measure what they say they do. No test here asserts a speed."""

import json
import re
import shlex
import sys
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from torchdata_ext import DataLoader, from_dataset

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT))  # benchmarks/ is not installed

from benchmarks import remote_store  # noqa: E402
from benchmarks.__main__ import main  # noqa: E402
from benchmarks.benchmark import MIB, Case  # noqa: E402
from benchmarks.consumer import Epoch, figures_of, read_epoch  # noqa: E402
from benchmarks.fronts import OUR_FRONTS  # noqa: E402
from benchmarks.loaders import LOADERS, PEERS, obstacle  # noqa: E402
from benchmarks.parser import SUITES, parse  # noqa: E402
from benchmarks.photo import as_jpeg  # noqa: E402
from benchmarks.pipelines import PIPELINES  # noqa: E402
from benchmarks.runner import memory, rounds  # noqa: E402
from benchmarks.runner.process import Run, RunFailed, compiled_copy  # noqa: E402
from benchmarks.runner.results import median_of  # noqa: E402
from benchmarks.suites import peer_settings, real, sweep  # noqa: E402
from benchmarks.targets import BEST_PEER, TARGETS, judge  # noqa: E402
from benchmarks.turns import take_turns  # noqa: E402
from benchmarks.workloads import WORKLOADS  # noqa: E402

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks read /proc")


def figures(speed, wait_share, wait_p95_ms, peak_mib, idle_mib, epoch_peaks_mib):
    return dict(locals())


PEER = figures(100, 0.3, 200, 300, 200, [250, 300])


# The workloads and their figures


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


@pytest.mark.parametrize("load", [remote_store.get, remote_store.get_async])
def test_the_remote_store_serves_every_item_over_http(load):
    with remote_store.server() as port:
        keys = from_dataset(range(128)).sharding_filter()
        batches = list(DataLoader(keys.map(partial(load, port)), 32, num_workers=1, concurrency=64))
    rows = np.concatenate([batch["data"] for batch in batches])
    assert rows.shape == (128, 4000) and (rows == np.arange(128)[:, None]).all()


def test_times_leave_out_the_first_epoch_and_memory_is_a_rise():
    epochs = [Epoch(1, 5, [3.0], 0), Epoch(5, 7, [0.25], 0.25), Epoch(7, 9, [0.25], 0.25)]
    levels = [(0, 900), (0.9, 100), (2, 180), (6, 130), (8, 150), (9.9, 110), (11, 999)]
    readings = [(moment, mib * MIB) for moment, mib in levels]
    found = memory.fill_in(figures_of(epochs, items=20, built_at=1, idle_at=10), readings)
    assert found == figures(10, 0.25, 250, 80, 10, [80, 30, 50])


def test_one_wild_round_does_not_move_the_median():
    assert median_of([PEER, PEER | {"peak_mib": 9000, "epoch_peaks_mib": [1, 9000]}, PEER]) == PEER


def test_turns_go_back_and_forth_and_the_first_only_warms_up():
    clock = partial(next, iter(range(6)))
    assert take_turns({"a": clock, "b": clock}, turns=2) == {"a": [3, 4], "b": [2, 5]}


def test_the_sweep_has_each_pair_of_values_and_lists_only_the_losses():
    cells = sweep.cells(seed=0)
    assert len({(cell.collate, cell.workers) for cell in cells}) == 9 and len(cells) < 20
    level = {f"{name}.peak_mib": 100 for name in ("torch", "default", "pooled")} | {"default.ratio": 0.96}
    medians = {"level": level, "worse": level | {"pooled.ratio": 0.9, "default.peak_mib": 110}}
    losses = sweep.BENCHMARK.verdicts("Beside torch", medians, None)
    assert [(loss.target.split(", at")[0], loss.value) for loss in losses] == [
        ("worse: peak, default / torch", 1.1),
        ("worse: speed, pooled / torch", 0.9),
    ]


def test_every_target_can_pass_miss_or_go_unmeasured():
    better, worse = figures(700, 0.01, 10, 30, 10, [30, 29, 28]), PEER | {"speed": 89, "peak_mib": 331}
    for target in TARGETS:
        others = {name: PEER for name in LOADERS if name != target.loader}
        each = [others | {target.loader: better}, others | {target.loader: worse}, others]
        assert [judge(target, medians).outcome for medians in each] == ["pass", "miss", "not measured"], (
            target
        )


def test_the_best_peer_is_the_fastest_that_ran_and_the_missing_are_named():
    target = next(target for target in TARGETS if target.peer == BEST_PEER)
    speeds = {"torch": 100, "spdl": 200, "grain": 150, "ours": 700, "dataloader": 900}
    verdict = judge(target, {name: PEER | {"speed": speed} for name, speed in speeds.items()})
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


LIBRARIES = {"imagefolder": "torchvision", "albumentations": "albumentations", "arrow_text": "datasets"}
QUICK = "six_sources", "table", "numpy_table", "noisy_table"


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in QUICK else [pytest.mark.slow]) for name in PIPELINES]
)
def test_each_real_pipeline_runs_through_every_front(tmp_path, name):
    pytest.importorskip(LIBRARIES.get(name, "torch"))
    pipeline = PIPELINES[name]
    found = real.race(pipeline, pipeline.make(12, tmp_path), ["torch", *OUR_FRONTS], turns=1)
    assert all(found[f"{front}.ratio"] > 0 for front in OUR_FRONTS)


# The parser


def test_every_command_in_the_docs_is_understood(tmp_path):
    pytest.importorskip("av")
    pages = "".join(page.read_text() for page in [*ROOT.glob("docs/*.md"), ROOT / "benchmarks/README.md"])
    assert "-m benchmarks." not in pages
    commands = [shlex.split(text) for text in re.findall(r"python -m benchmarks ([^`#\n]+)", pages)]
    paths = {"FOLDER": str(tmp_path), "../before": str(ROOT)}
    named = {
        parse([paths.get(word, word) for word in words])[1].benchmark
        for words in commands
        if "--help" not in words
    }
    assert named == set(SUITES)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--rounds 0", "--rounds must be above 0"),
        ("--scale nan", "--scale: must be above 0"),
        ("--service fast", "is not NAME=VALUE"),
        ("--against tests", "holds no package"),
        ("--json missing/out.json", "does not exist"),
        ("--chart chart.gif", "must end in"),
        ("--turns 3", "unrecognized"),
    ],
)
def test_a_bad_option_is_named(arguments, message, capsys):
    with pytest.raises(SystemExit):
        parse(["synthetic", *arguments.split()])
    assert message in capsys.readouterr().err


def test_an_unreadable_photograph_names_the_flag(tmp_path):
    with pytest.raises(SystemExit, match="--photo"):
        main(["synthetic", "--workloads", "jpeg", "--photo", str(tmp_path / "missing.jpg")])


# The order of the rounds, and the report


def package(folder, source=""):
    (folder / "torchdata_ext").mkdir(parents=True)
    (folder / "torchdata_ext/__init__.py").write_text(source)
    return folder


@pytest.fixture
def bench(monkeypatch, tmp_path):
    """`synthetic` with a saved result, and runs that only note their order. Returns the status and that."""
    order = []

    class Noted:
        def __init__(self, case, holder):
            self.label = case.label
            self.changes = json.loads((holder / "torchdata_ext/__init__.py").read_text())

        def measure(self, timeout_s, watches_memory):
            order.append(self.label + ("-old" if self.changes else ""))
            if self.label == "stock" and order.count("stock") == 2:
                raise RunFailed("exit status 1")
            return PEER | self.changes.get(self.label, {})

        await_imports = close = staticmethod(lambda: None)

    def run(arguments):
        order.clear()
        return main(["synthetic", *arguments.split(), "--json", f"{tmp_path}/saved.json"]), " ".join(order)

    monkeypatch.setattr(rounds, "Run", Noted)
    monkeypatch.setattr(rounds, "ROOT", package(tmp_path / "new", "{}"))
    return run


def test_loaders_alternate_and_one_that_fails_has_no_figures(bench, capsys):
    status, order = bench("--workloads tokens --loaders torch stock ours")
    assert (status, order) == (1, "torch stock ours stock ours torch ours torch")
    output = capsys.readouterr().out
    assert "**stock failed**: exit status 1" in output
    assert "| stock |" not in output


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


@pytest.mark.parametrize("change", ["--scale 0.5", "--service mode=replicas", "--workers 0"])
def test_figures_of_other_settings_are_not_mixed_in(bench, change):
    bench("--workloads tokens --rounds 1 --loaders ours")
    with pytest.raises(SystemExit, match=r"was measured with .* another file"):
        bench(f"--workloads tokens --loaders ours {change}")


def test_a_file_that_holds_no_results_is_left_alone(bench, tmp_path):
    (tmp_path / "saved.json").write_text("[1]")
    with pytest.raises(SystemExit, match="holds no results"):
        bench("--workloads tokens")
    assert (tmp_path / "saved.json").read_text() == "[1]"


def test_peers_run_on_the_speed_workloads_and_one_that_is_missing_is_shown(
    bench, monkeypatch, tmp_path, capsys
):
    for name in ("nodes", "spdl", "grain", "batchgenerators"):
        monkeypatch.setitem(LOADERS, name, LOADERS[name]._replace(folder=tmp_path))
    assert bench("--workloads skewed --rounds 1") == (0, "torch tuned stock ours dataloader torchmode")
    assert bench("--workloads lidar --rounds 1") == (0, "torch stock ours dataloader torchmode")
    assert capsys.readouterr().out.split("## `skewed`")[-1].count("cannot run**: it is not installed") == 4
    assert bench("--workloads clips --rounds 1 --ours") == (0, "ours dataloader torchmode installed")


def test_two_versions_take_turns_and_losses_are_listed(bench, tmp_path, capsys):
    before = {"ours": {"speed": 125, "peak_mib": 290}, "dataloader": {"speed": 104, "peak_mib": 200}}
    old = package(tmp_path / "old", json.dumps(before))
    _, order = bench(f"--workloads tokens --loaders torch ours dataloader --rounds 2 --against {old}")
    assert (
        order == "torch ours ours-old dataloader dataloader-old ours-old ours dataloader-old dataloader torch"
    )
    table, losses = capsys.readouterr().out.split("### Losses of more than 5%\n\n")
    assert "| `tokens`, ours | 125 | 100 | 0.80 (0.80 to 0.80) | 290 | 300 | 1.03 (1.03 to 1.03) |" in table
    assert losses.splitlines() == [
        "- `tokens`, ours: 0.80 of the speed",
        "- `tokens`, dataloader: a peak of 300 MiB, up from 200",
    ]


# Real processes


def measured(function, holder=ROOT, timeout_s=60, **case):
    return Run(Case("case", function, **case), holder).measure(timeout_s, watches_memory=False)


def test_a_run_that_overstays_is_ended():
    with pytest.raises(RunFailed, match="--timeout"):
        measured(partial(time.sleep, 60), timeout_s=0.05)


def test_a_run_uses_the_compiled_package_that_it_is_given(tmp_path):
    holder = compiled_copy(package(tmp_path / "old", "speed = 7"), tmp_path / "copy")
    assert list(holder.glob("torchdata_ext/__pycache__/*.pyc"))
    assert measured(partial(eval, "{'speed': __import__('torchdata_ext').speed}"), holder) == {"speed": 7}


def test_a_run_fails_if_the_package_came_from_elsewhere(tmp_path):
    other = package(tmp_path / "other")
    with pytest.raises(RunFailed, match=f"torchdata_ext was imported from {other}"):
        measured(dict, holder=tmp_path, imports=["torchdata_ext"], folder=other)


def saved_by(arguments, folder):
    assert main([*arguments.split(), "--rounds", "1", "--json", str(folder / "out.json")]) == 0
    return json.loads((folder / "out.json").read_text())["records"]


@pytest.mark.parametrize("only", ["dataloader", pytest.param("", marks=pytest.mark.slow, id="all")])
def test_the_loaders_that_are_installed_are_measured(only, tmp_path, capsys):
    # Three batches for two workers, so that an epoch ends in the middle of their round.
    arguments = f"synthetic --workloads tokens --scale 0.0015 --service prefetch_batches=3 --only={only}"
    tokens, output = saved_by(arguments, tmp_path)["`tokens`"], capsys.readouterr().out
    assert re.match("96 items.*prefetch_batches=3", tokens["note"])
    missing = {"installed", *(name for name in PEERS if obstacle(name, WORKLOADS["tokens"]))}
    assert set(tokens["medians"]) == {name for name in LOADERS if only in name} - missing
    for loader, found in tokens["medians"].items():
        assert f"| {loader} |" in output
        assert found["speed"] > 0 and len(found["epoch_peaks_mib"]) == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "rows"),
    [
        (f"real --pipelines table --scale 0.01 --turns 1 --against {ROOT}", 2),
        ("streams --rows 200000 --turns 1 --only With", 2),
        ("scaling --loaders ours --workers 2 --scale 0.01 --only workers", 2),
        ("concurrency --workloads http --scale 0.02 --ours --only coroutines", 2),
        ("executor --workers 2 --scale 0.2", 2),
        ("outgrowing --parts rows --scale 0.01 --only service", 2),
        ("outgrowing --parts cache --scale 0.02 --turns 1", 1),
        ("outgrowing --parts records --scale 0.01", 2),
        ("shapes --shapes many_parts --scale 0.01 --turns 1", 1),
        ("shapes --shapes image_and_mask_files --scale 0.1", 1),
        ("starts --scale 0.01 --turns 1 --only 12,000", 1),
        ("twelve_frames --videos 1 --turns 1", 1),
        ("video_memory --videos 9 --epochs 2 --small", 1),
    ],
    ids=lambda value: str(value).split()[0],
)
def test_a_small_run_fills_its_table(arguments, rows, tmp_path):
    pytest.importorskip("av")
    (record,) = saved_by(arguments, tmp_path).values()
    first_figure = record["columns"][0][1]
    assert [first_figure in row for row in record["medians"].values()] == [True] * rows
