"""A torch whose loader has one more argument."""

import inspect

import pytest
from torch.utils import data

import torchdata_ext
from torchdata_ext import DataLoader


@pytest.fixture(autouse=True, params=["worker_method", "_method"])
def later_torch(request, monkeypatch):
    """It keeps the argument under its own name or under another."""
    original = data.DataLoader.__init__

    def init(self, *args, worker_method="process", **kwargs):
        original(self, *args, **kwargs)
        setattr(self, request.param, worker_method)

    signature = inspect.signature(original)
    added = inspect.signature(init).parameters["worker_method"]
    init.__signature__ = signature.replace(parameters=[*signature.parameters.values(), added])
    monkeypatch.setattr(data.DataLoader, "__init__", init)


def is_torchs(loader):
    return type(iter(loader)).__module__ == "torch.utils.data.dataloader"


@pytest.mark.parametrize("workers", [0, 1])
def test_a_loader_that_uses_the_argument_stays_torchs(workers):
    loader = DataLoader(range(4), 2, num_workers=workers, worker_method="thread")
    assert is_torchs(loader) and [batch.tolist() for batch in loader] == [[0, 1], [2, 3]]
    assert "torch's argument worker_method" in loader.explain()
    assert not is_torchs(DataLoader(range(4), 2, num_workers=workers, worker_method="process"))


@pytest.mark.parametrize("cls", [data.DataLoader, DataLoader])
def test_under_install_the_report_gives_the_reason(cls):
    with torchdata_ext.install() as installed:
        assert is_torchs(cls(range(4), worker_method="thread")) and not is_torchs(cls(range(4)))
    assert "worker_method" in installed.report()


def test_what_torchs_iterator_cannot_do_is_refused_by_name():
    with pytest.raises(ValueError, match=r"on_error.*worker_method"):
        DataLoader(range(4), worker_method="thread", on_error="skip")
    with pytest.raises(TypeError, match="no_such_argument"):
        DataLoader(range(4), no_such_argument=1)
    loader = DataLoader(range(4), worker_method="thread")
    with pytest.raises(ValueError, match=r"worker_method.*exact_resume=False"):
        loader.load_state_dict(loader.state_dict())
    with pytest.warns(UserWarning, match="exact_resume=False"):
        DataLoader(range(4), worker_method="thread", exact_resume=False).load_state_dict(loader.state_dict())
