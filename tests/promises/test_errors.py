"""In every set-up, an error comes in its place, says what and where, and leaves the loader usable."""

import pytest
from mishaps import At, notices, refuse, sleep_for_ever, until_error
from setups import (
    COUNT,
    EACH_PLAN_WITH_WORKERS,
    EVERY_SETUP,
    ONE_OF_EACH_PLAN,
    content,
    each_setup,
    items,
)
from support import is_gone

from torchdata_ext import WorkerError

pytestmark = pytest.mark.filterwarnings("ignore:In epoch")
BAD = [1, 8, 9, 22]


def is_whole(loader):
    return sorted(items(content(loader))) == list(range(COUNT))


@EVERY_SETUP
def test_an_exception_comes_after_the_batches_before_it_with_its_traceback(setup, tmp_path):
    loader, before = setup.loader(At(setup.item_in(3), refuse, tmp_path / "met")), []
    with pytest.raises(ValueError, match="a bad item") as caught:
        before.extend(loader)
    text = str(caught.getrepr(style="native"))
    del caught
    assert content(before) == setup.unbroken()[0][:3] and "in refuse" in text
    assert not setup.is_ours or (is_whole(loader) and not loader.stats().restarts)


@EACH_PLAN_WITH_WORKERS
def test_a_timeout_shows_the_stack_and_ends_the_worker(setup, tmp_path):
    stuck = At(setup.item_in(0), sleep_for_ever, tmp_path / "met")
    batches = iter(setup.loader(stuck, timeout=0.3))
    pid = stuck.pid()
    before, text = until_error(batches, WorkerError)
    assert not before and "timeout=0.3 s" in text and "in sleep_for_ever" in text
    assert is_gone(pid)


def damage(index):
    if index in BAD:
        raise OSError(f"file {index} is damaged")


def can_skip(setup):
    """`mode="torch"` refuses `on_error`, and a generator that has raised cannot go on."""
    return setup.front != "installed" and setup.options.get("mode") != "torch" and not setup.is_a_generator


@each_setup(can_skip)
def test_on_error_leaves_out_the_bad_samples_alone_and_counts_them(setup):
    loader = setup.loader(damage, on_error="skip")
    with notices() as said:
        found = items(content(loader))
    assert sorted(found) == [index for index in range(COUNT) if index not in BAD]
    row = loader.stats().epochs[0]
    assert row.failed_samples == 4 and sorted(int(failure.item) for failure in row.failures) == BAD
    assert len(said) == 1 and "is damaged" in said[0]


@each_setup(can_skip, ONE_OF_EACH_PLAN)
def test_past_max_errors_the_error_names_the_limit_and_has_the_last_traceback(setup):
    _, text = until_error(setup.loader(damage, on_error="skip", max_errors=3), WorkerError)
    assert "max_errors=3" in text and "is damaged" in text and "in damage" in text
