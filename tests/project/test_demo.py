"""The demo runs from any directory, on its own files and on the untidy folders that people have."""

import multiprocessing
import re
import shutil
import signal
import subprocess
import sys
import tempfile

import numpy as np
import psutil
import pytest
import torch
from PIL import Image
from support import wait_until

from torchdata_ext._demo import folder, memory, samples, watcher
from torchdata_ext._demo.records import Example, StockFailed, Training
from torchdata_ext._system.process_tree import ProcessTree
from torchdata_ext.cli import main
from torchdata_ext.monitor._outputs import CommandError

EXIF_ORIENTATION = 0x0112


def save(path, picture=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (picture or Image.linear_gradient("L").convert("RGB")).save(path, **options)
    return path


def only_error(capsys):
    (line,) = capsys.readouterr().err.splitlines()
    return line


def test_the_demo_prints_both_services_for_each_epoch(tmp_path):
    arguments = ["demo", "--epochs", "2", "--samples", "10", "--workers", "2"]
    command = [sys.executable, "-m", "torchdata_ext", *arguments]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    rows = [line.split() for line in result.stdout.splitlines() if re.fullmatch(r" +\d( +[\d.,]+){6}", line)]
    assert [row[0] for row in rows] == ["1", "2"]
    assert all(int(mib.replace(",", "")) > 0 for row in rows for mib in row[1:3])
    assert re.search(r"stock: 100%.* 4/4", result.stderr)
    assert re.search(r"ours: 100%.* 4/4", result.stderr)
    assert "Warning" not in result.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_with_a_small_dev_shm_stock_fails_in_words_and_ours_is_shown(tmp_path):
    script = 'mount -t tmpfs -o size=8m tmpfs /dev/shm && exec "$@"'  # less than one batch
    confined = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh"]
    if not shutil.which("unshare") or subprocess.run([*confined, "true"], capture_output=True).returncode:
        pytest.skip("needs a private mount namespace")
    arguments = ["demo", "--epochs", "1", "--samples", "16", "--workers", "2"]
    command = [*confined, sys.executable, "-m", "torchdata_ext", *arguments]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert re.search(
        r"Stock failed.*shared memory.*/dev/shm.*8\.0\sMiB.*--shm-size", result.stdout, re.DOTALL
    )
    assert re.search(r"^ +1( +- +[\d.,]+){3}$", result.stdout, re.MULTILINE)
    assert "Traceback" not in result.stdout + result.stderr


@pytest.fixture
def train_with(tmp_path, monkeypatch):
    """`train_with(service, source)` watches this program in place of a training run."""
    popen = subprocess.Popen

    def run(service, source):
        program = [sys.executable, "-c", f"import os, signal, sys, threading\n{source}"]
        monkeypatch.setattr(subprocess, "Popen", lambda _, **options: popen(program, **options))
        return watcher.run_and_watch(Training(service, [], 1, 1), tmp_path)

    return run


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("threading.Thread(target=lambda: 1 / 0).start(); signal.pause()", "raised ZeroDivisionError"),
        ("os.fork() or os._exit(1); signal.pause()", "workers died"),
        ("raise OSError(28, 'No space left on device')", "ran out of shared memory"),
        ("os.kill(os.getpid(), signal.SIGKILL)", "status -9"),
    ],
    ids=["a batch is not sent", "a worker dies silently", "it raises", "it is killed"],
)
def test_each_failure_of_stock_ends_its_run_with_a_reason(train_with, capfd, source, reason):
    with pytest.raises(StockFailed, match=reason):
        train_with("stock", source)
    assert not capfd.readouterr().err.strip()


def test_a_failure_of_ours_is_an_error_and_keeps_its_traceback(train_with, capfd):
    with pytest.raises(CommandError, match="status 1"):
        train_with("ours", "1 / 0")
    assert "ZeroDivisionError" in capfd.readouterr().err


def test_a_terminated_demo_leaves_no_process_and_no_file(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    demo = multiprocessing.get_context("fork").Process(target=main, args=(["demo", "--samples", "8"],))
    demo.start()
    wait_until(psutil.Process(demo.pid).children)
    (training,) = psutil.Process(demo.pid).children()
    demo.terminate()
    demo.join()
    assert demo.exitcode == 128 + signal.SIGTERM
    assert not training.is_running()
    assert not list(tmp_path.iterdir())


def test_an_untidy_folder_gives_its_readable_pictures(tmp_path):
    good = {save(tmp_path / "A.JPG"), save(tmp_path / "trip" / "día 2" / "b.c.Png")}
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "A.JPG").read_bytes()[:900])
    (tmp_path / "empty.png").touch()
    (tmp_path / "notes.txt").write_text("not a picture")
    (tmp_path / "._A.JPG").write_bytes(b"resource fork")
    (tmp_path / "gone.jpg").symlink_to(tmp_path / "nowhere")
    save(tmp_path / ".thumbnails" / "a.jpg")
    examples, notes = folder.read(tmp_path, limit=8)
    assert set(examples) == {Example(path, None) for path in good}
    assert "Skipped 2" in " ".join(notes)
    assert "derived" in " ".join(notes)
    assert len(folder.read(tmp_path, limit=1)[0]) == 1


def test_masks_are_found_by_either_rule(tmp_path):
    nested = Example(save(tmp_path / "images/a/x.1.jpg"), save(tmp_path / "masks/a/x.1.png"))
    beside = Example(save(tmp_path / "y.JPG"), save(tmp_path / "y_mask.png"))
    save(tmp_path / "unlabelled.jpg")
    examples, notes = folder.read(tmp_path, limit=8)
    assert set(examples) == {nested, beside}
    assert "Left out 1" in " ".join(notes)
    assert folder.read(tmp_path / "images", limit=8)[0] == [nested]


@pytest.mark.each_value_once
@pytest.mark.parametrize("size", [(2, 3), (900, 40)])
@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGB", "RGBA", "CMYK", "I;16", "I", "F"])
def test_any_mode_and_size_gives_the_same_shapes(mode, size, tmp_path):
    path = save(tmp_path / "x.tif", Image.linear_gradient("L").resize(size).convert(mode))
    for mask_path in (None, path):
        image, mask = samples.load(Example(path, mask_path))
        assert (image.shape, image.dtype) == ((3, 256, 256), torch.float32)
        assert (mask.shape, mask.dtype) == ((256, 256), torch.int64)
        assert 0 <= image.min() <= image.max() <= 1
        assert set(mask.unique().tolist()) <= {0, 1}


def test_a_16_bit_picture_is_scaled_and_not_clipped(tmp_path):
    ramp = np.linspace(1000, 60000, 64 * 64).reshape(64, 64).astype(np.uint16)
    pixels, _ = samples.decode(Example(save(tmp_path / "x.png", Image.fromarray(ramp)), None))
    assert 100 < pixels.mean() < 160


def test_a_rotated_photograph_lines_up_with_its_upright_mask(tmp_path):
    upright = Image.new("L", (60, 120))
    upright.paste(255, (0, 0, 60, 60))
    exif = Image.Exif()
    exif[EXIF_ORIENTATION] = 6
    picture = save(tmp_path / "x.jpg", upright.transpose(Image.Transpose.ROTATE_90), exif=exif)
    pixels, classes = samples.decode(Example(picture, save(tmp_path / "x_mask.png", upright)))
    assert ((pixels[..., 0] > 127) == classes).mean() > 0.98


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("missing", "not found"),
        ("empty", "no pictures"),
        ("bad", "can be read"),
        ("bad/x.jpg", "not a folder"),
    ],
)
def test_a_bad_folder_gets_one_line_with_the_fix(name, message, tmp_path, capsys):
    (tmp_path / "empty").mkdir()
    (tmp_path / "bad").mkdir()
    (tmp_path / "bad" / "x.jpg").write_text("not a picture")
    assert main(["demo", "--images", str(tmp_path / name)]) == 1
    line = only_error(capsys)
    assert message in line
    assert "--images" in line


@pytest.mark.parametrize(("module", "distribution"), [("PIL", "pillow"), ("tqdm", "tqdm")])
def test_a_missing_extra_gets_one_line_with_the_command(module, distribution, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, module, None)
    assert main(["demo"]) == 1
    assert f"pip install {distribution}" in only_error(capsys)


def test_a_bad_count_names_the_flag_and_the_value(capsys):
    with pytest.raises(SystemExit):
        main(["demo", "--epochs", "0"])
    assert re.search("--epochs.*'0'", capsys.readouterr().err)


HOLD_64_MIB = """
import ctypes, mmap, os, sys
size, how = 64 * 2**20, sys.argv[1]
if how == "private":
    data = b"x" * size
else:
    descriptor = ctypes.CDLL(None).memfd_create(b"held", 0)
    for _ in range(64):
        os.write(descriptor, b"x" * 2**20)
    if how != "unmapped":
        data = mmap.mmap(descriptor, size)
        data[:: mmap.PAGESIZE]
    if how == "closed":
        os.closerange(3, 100)
child = os.fork()
if child:
    print(flush=True)
sys.stdin.read()
if child:
    os.wait()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("how", ["private", "unmapped", "mapped", "closed"])
def test_memory_that_two_processes_share_counts_once(how):
    command = [sys.executable, "-c", HOLD_64_MIB, how]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        assert 64 <= memory.tree_bytes(ProcessTree(process.pid)) / 2**20 < 100
