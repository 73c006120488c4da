"""``torchdata-ext run``. Plain ``python`` is the oracle for all that the script sees and gives."""

import json
import signal
import subprocess
import sys
import sysconfig
import textwrap
from pathlib import Path

import numpy as np
import pytest
from support import FREE_THREADED, slow, start_script

from integrations.trainings import on_two_ranks
from torchdata_ext import cli

RUN = ["-m", "torchdata_ext", "run"]
COMMAND = [str(Path(sysconfig.get_path("scripts"), "torchdata-ext")), "run"]
TRAIN = """\
    import atexit, os, sys
    os.environ["OMP_NUM_THREADS"] = "1"
    assert "torch" not in sys.modules or __name__ != "__main__"
    import torch

    class Noise(torch.utils.data.Dataset):
        def __len__(self):
            return 12

        def __getitem__(self, index):
            return torch.rand(())

    def train(*_, **arguments):
        torch.manual_seed(0)
        loader = torch.utils.data.DataLoader(Noise(), 4, True, num_workers=1, **arguments)
        for batch in loader:
            print(batch.tolist(), flush=True)
            yield

    def on_rank(rank):
        list(train(multiprocessing_context="fork"))
"""
LINE = 15


def script(*lines):
    return (
        textwrap.dedent(TRAIN) + "\nif __name__ == '__main__':\n" + "".join(f"    {line}\n" for line in lines)
    )


def finish(process):
    with process:
        output, errors = process.communicate()
    return process.returncode, output, errors


def beside_python(folder, source, *arguments, options=()):
    """Check that the status and the output are those of plain Python, and return the report."""
    plain = start_script(folder, source, *arguments)
    (status, output, errors), expected = (
        finish(start_script(folder, source, *arguments, launcher=[*RUN, *options])),
        finish(plain),
    )
    assert (status, output) == expected[:2], errors
    assert errors.startswith(expected[2])
    return status, errors.removeprefix(expected[2])


SEES = "print(sys.argv, sys.path, __name__, __file__, __spec__, sorted(globals()), torch.get_num_threads())"


def test_the_script_sees_what_it_sees_under_python_and_gets_a_report(tmp_path):
    source = script(SEES, "atexit.register(print, 'its own exit')", "list(train())", "sys.exit(3)")
    options = ["--json", "report.json", "--memory-budget", "64MiB", "--prefetch-batches=2"]
    status, report = beside_python(tmp_path, source, "--json", "-m", "--", "a b", "-h", options=options)
    assert status == 3 and report.startswith(
        f"\ntorchdata-ext: 1 loader ran.\n\n{tmp_path}/script.py:{LINE}\n"
    )
    assert "1 epoch, 3 batches. The step waited for" in report and "Peak memory:" in report
    saved = json.loads((tmp_path / "report.json").read_text())
    (loader,) = saved["loaders"]
    assert (saved["version"], saved["rank"]) == (1, None)
    assert (loader["file"], loader["line"], loader["mode"]) == (f"{tmp_path}/script.py", LINE, "torch")
    assert 0 < loader["wait_share"] <= 1 and loader["peak_memory"] > 0
    causes = [finding["cause"] for finding in loader["findings"]]
    assert not causes or (FREE_THREADED and causes == ["copy-on-read"])  # there a collection copies pages


@pytest.mark.always_spawned
@pytest.mark.parametrize("method", ["spawn", slow("forkserver")])
def test_workers_find_the_scripts_classes_and_an_error_keeps_its_traceback(tmp_path, method):
    source = script(
        f"for _ in train(multiprocessing_context={method!r}):", "    raise KeyError('in the step')"
    )
    status, report = beside_python(tmp_path, source)
    assert status == 1 and report.count("torchdata-ext:") == 1 and "1 epoch, 1 batch." in report


def test_a_module_runs_with_the_interpreters_flags_and_the_systems_sitecustomize(tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("MARK = 'theirs'")
    shown = "print(sys.argv, sys.path, __spec__.name, sys.flags.optimize, sys.modules['sitecustomize'].MARK)"
    (tmp_path / "job.py").write_text(script(shown, "import torchdata_ext", "list(train())"))
    environment = {"PYTHONPATH": f"{tmp_path / 'site'}:{Path(cli.__file__).parents[1]}"}

    def start(*words):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen([sys.executable, *words], cwd=tmp_path, env=environment, **pipes)

    plain = start("-Om", "job", "--mode", "--", "x")
    found, expected = (
        finish(start("-Om", *RUN[1:], "--mode", "torch", "-m", "job", "--mode", "--", "x")),
        finish(plain),
    )
    assert found[:2] == expected[:2] and "1 theirs" in found[1] and f"job.py:{LINE}" in found[2]


def test_ctrl_c_ends_it_as_it_ends_python_and_the_report_still_comes(tmp_path):
    # Not one long wait, since Python misses a signal that comes just before a blocking call.
    wait = "    while True: time.sleep(0.05)"
    source = script("import time", "for _ in train(persistent_workers=True):", wait)
    with start_script(tmp_path, source, launcher=RUN) as process:
        assert process.stdout.readline()
        process.send_signal(signal.SIGINT)
        errors = process.stderr.read()
    assert process.returncode == -signal.SIGINT
    assert errors.index("KeyboardInterrupt") < errors.index("1 epoch, 1 batch.")


@pytest.mark.slow
def test_the_command_reports_while_the_job_runs_and_at_sigterm(tmp_path, capsys):
    source = script("for _ in train():", "    sys.stdin.read()")
    options = ["--json", "report.json", "--trace", "trace.json", "--every", "0.2"]
    with start_script(tmp_path, source, launcher=[*RUN, *options]) as process:
        assert process.stdout.readline() and any("1 epoch, 1 batch." in line for line in process.stderr)
        assert cli.main(["report", str(process.pid)]) == 0 and "1 epoch, 1 batch." in capsys.readouterr().out
        process.terminate()
        assert process.wait() == -signal.SIGTERM
    assert json.loads((tmp_path / "report.json").read_text())["loaders"][0]["batches"] == 1
    assert "load" in {
        event["name"] for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    }


def test_the_command_runs_a_script_that_imports_this_package_first_or_no_torch_at_all(tmp_path):
    command = [*COMMAND, "--json", "report.json"]
    source = "import torchdata_ext, torch; print(*torch.utils.data.DataLoader(range(2), None))"
    status, output, errors = finish(start_script(tmp_path, source, launcher=command))
    assert (status, output) == (0, "0 1\n") and "1 loader ran." in errors
    status, output, errors = finish(start_script(tmp_path, "print(1)", launcher=command))
    assert (status, output) == (0, "1\n") and "did not import torch" in errors
    assert json.loads((tmp_path / "report.json").read_text())["loaders"] == []


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_processes_that_the_script_starts_report_for_themselves(tmp_path, method):
    source = script(
        "list(train())", f"torch.multiprocessing.start_processes(on_rank, start_method={method!r})"
    )
    status, _, errors = finish(start_script(tmp_path, source, launcher=[*RUN, "--json", "out.json"]))
    assert status == 0 and errors.count("torchdata-ext: 1 loader ran.") == 2 == errors.count("torchdata-ext:")
    assert len(list(tmp_path.glob("out.pid*.json"))) == 1 and (tmp_path / "out.json").exists()


@pytest.mark.timeout(450)
def test_each_rank_under_torchrun_reports_and_has_a_file(tmp_path):
    group = "torch.distributed.init_process_group('gloo')", "torch.distributed.destroy_process_group()"
    errors = on_two_ranks(tmp_path, script(group[0], "list(train())", group[1]), *RUN, "--json", "out.json")
    for rank, name in enumerate(["out.json", "out.rank1.json"]):
        assert f"1 loader ran on rank {rank}." in errors
        assert json.loads((tmp_path / name).read_text())["rank"] == rank


@pytest.mark.parametrize(
    ("words", "named"),
    [
        ("--memory-budget lots train.py", "memory_budget='lots'"),
        ("--prefetch-batches 0 train.py", "prefetch_batches=0"),
        ("--mode fast -m train", "mode='fast'"),
        ("--between-epochs prefetch train.py", "conflicts with mode='torch'"),
        ("--json nowhere/out.json train.py", "--json 'nowhere/out.json': there is no folder"),
        ("--trace nowhere/out.json train.py", "--trace 'nowhere/out.json': there is no folder"),
        ("--json out.json --trace ./out.json train.py", "name the same file"),
        ("--every 0 train.py", "seconds from 0.1 to 86,400, not '0'"),
        ("--every nan train.py", "not 'nan'"),
        ("--every 5m train.py", "not '5m'"),
        ("--memory 1GiB train.py", "--memory"),
        ("--mode auto", "give a script"),
        ("-m", "give a script"),
    ],
)
def test_a_wrong_option_is_named_before_the_script_starts(capsys, monkeypatch, words, named):
    monkeypatch.setattr("os.execve", lambda *_: pytest.fail("the script was started"))
    with pytest.raises(SystemExit) as ended:
        sys.exit(cli.main(["run", *words.split()]))
    assert ended.value.code == 2 and named in capsys.readouterr().err


@pytest.mark.skipif(np.__version__ < "2", reason="there `import torch` itself needs that module")
def test_a_script_whose_folder_hides_a_standard_module_runs_on_torchs_engine(tmp_path):
    (tmp_path / "secrets.py").write_text("TOKEN = 1")
    source = "import torch; print(*torch.utils.data.DataLoader(range(2), None))"
    status, output, errors = finish(start_script(tmp_path, source, launcher=COMMAND))
    assert (status, output) == (0, "0 1\n") and "could not be imported" in errors
