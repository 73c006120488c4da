"""The examples in the README and the docs run, and their links lead somewhere."""

import importlib
import re
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from support import same

import torchdata_ext

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "benchmarks/README.md", *sorted((ROOT / "docs").rglob("*.md"))]
EACH_PAGE = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def examples(page):
    """A block marked `python notest` needs a cluster or a model."""
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def what_files_md_assumes():
    np.save("images.npy", np.zeros((8, 4)))
    np.zeros((20, 1024), np.int32).tofile("tokens.bin")
    return {}


def what_video_md_assumes():
    pytest.importorskip("videos").encode(Path("one.mp4"), frames=60)
    return {"paths": ["one.mp4"], "labels": [0]}


def what_copied_records_md_assumes():
    Path("train.jsonl").write_text("{}\n" * 3)
    return {}


def what_recipes_md_assumes():
    def add_scalar(name, value, step):
        assert isinstance(name, str) and isinstance(value, int | float) and step == 0

    sources = {"photos": ["a", "b"], "drawings": ["cc"], "texts": range(1, 20), "tokenize": torch.ones}
    return {**sources, "writer": types.SimpleNamespace(add_scalar=add_scalar)}


EVERY_PAGE_ASSUMES = {
    "dataset": range(200),
    "paths": ["a", "b"],
    "decode": len,
    "augment": same,
    "train_step": same,
}
ASSUMED = {
    "files.md": what_files_md_assumes,
    "video.md": what_video_md_assumes,
    "video-memory.md": lambda: {**what_video_md_assumes(), "world_size": 2, "rank": 1, "workers": 2},
    "copied-records.md": what_copied_records_md_assumes,
    "recipes.md": what_recipes_md_assumes,
    "stalls.md": lambda: {"datasets": [range(20), range(30)]},
    "monitor.md": lambda: {"loader": range(3)},
}


@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module = types.ModuleType("example")
    monkeypatch.setitem(sys.modules, "example", module)
    vars(module).update(EVERY_PAGE_ASSUMES, **ASSUMED.get(page.name, dict)())
    try:
        for example in examples(page):
            exec(compile(example, str(page), "exec"), vars(module))
            if "pipe" in vars(module):
                assert list(module.pipe)
    finally:
        vars(module).clear()


def test_the_architecture_page_names_files_and_methods_that_exist():
    page, package = (ROOT / "docs/architecture.md").read_text(), ROOT / "torchdata_ext"
    paths = re.findall(r"`(\w[\w/]*(?:\.py|/))`", page)
    assert paths and not [path for path in paths if not ((package / path).exists() or (ROOT / path).exists())]
    places = re.findall(r"`(\w+)\.(\w+)` in `([\w/]+)\.py`", page)
    assert places
    for cls, method, path in places:
        module = importlib.import_module(f"torchdata_ext.{path.replace('/', '.')}")
        assert method in vars(getattr(module, cls))


@EACH_PAGE
def test_the_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)(?:#([^)]*))?\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


def test_the_public_names_are_the_documented_ones():
    table = (ROOT / "docs/api.md").read_text().partition("## ")[0]
    assert set(torchdata_ext.__all__) == set(re.findall(r"`(\w+)`", table)) - {
        "torchdata_ext",
        "RuntimeError",
    }
