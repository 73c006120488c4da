"""The notebooks run in a real kernel, where their own assertions check their claims."""

import importlib.util
import json
import re
import shutil
import sys
from pathlib import Path

import pytest
from support import slow

FOLDER = Path(__file__).resolve().parents[2] / "notebooks"
LOCAL_PATH = re.compile(r"(?<![\w./<])/(?!dev/shm\b)[\w.-]+/[\w.-]+|\b[A-Z]:\\|site-packages")
NOTEBOOKS = sorted(FOLDER.glob("*.ipynb"))


@pytest.fixture
def refresh():
    pytest.importorskip("nbclient")
    pytest.importorskip("ipykernel")
    spec = importlib.util.spec_from_file_location("refresh", FOLDER / "refresh.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def texts(notebook):
    for cell in notebook["cells"]:
        yield "".join(cell["source"])
        for output in cell.get("outputs", ()):
            yield "".join(output.get("text", ""))
            yield from ("".join(text) for kind, text in output.get("data", {}).items() if "text/" in kind)


def check_finished(notebook):
    code = [cell for cell in notebook["cells"] if cell["cell_type"] == "code"]
    outputs = [output for cell in code for output in cell["outputs"]]
    assert [cell["execution_count"] for cell in code] == list(range(1, len(code) + 1))
    assert [output for output in outputs if output["output_type"] == "error"] == []
    assert {"image/png", "text/markdown"} <= {kind for output in outputs for kind in output.get("data", ())}
    assert [found for text in texts(notebook) for found in LOCAL_PATH.findall(text)] == []


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_the_saved_notebook_has_plots_and_an_answer_but_no_errors_or_local_paths(path):
    check_finished(json.loads(path.read_text(encoding="utf-8")))


@pytest.mark.parametrize(
    "path", [path if "resume" in path.stem else slow(path) for path in NOTEBOOKS], ids=lambda path: path.stem
)  # the others measure memory and time, for half a minute each
@pytest.mark.timeout(300)
@pytest.mark.skipif(sys.platform != "linux", reason="the notebooks fork, and read PSS")
def test_the_notebook_runs_and_its_claims_hold(path, refresh):
    if "in `/dev/shm`" in path.read_text(encoding="utf-8") and shutil.disk_usage("/dev/shm").free < 2**30:
        pytest.skip("the loader that it compares with needs more room in /dev/shm")
    check_finished(refresh.clean(refresh.execute(path)))


def test_refreshing_saves_outputs_without_paths_and_keeps_a_failing_notebook(refresh, tmp_path, monkeypatch):
    from nbformat import v4, write

    good, bad = tmp_path / "good.ipynb", tmp_path / "bad.ipynb"
    source = "import json, pytest\nprint(json.__file__, '/dev/shm')\npytest.__file__"
    write(v4.new_notebook(cells=[v4.new_code_cell(source, metadata={"scrolled": True})]), good)
    write(v4.new_notebook(cells=[v4.new_code_cell("assert 1 > 2")]), bad)
    before = bad.read_bytes()
    monkeypatch.setattr(sys, "argv", ["refresh.py", str(bad), str(good)])

    with pytest.raises(SystemExit, match=r"unchanged: bad\.ipynb$"):
        refresh.main()

    saved = json.loads(good.read_text())
    assert [text for text in texts(saved) if text] == [source, "__init__.py /dev/shm\n", "'__init__.py'"]
    assert saved["cells"][0]["metadata"] == {}
    assert bad.read_bytes() == before
