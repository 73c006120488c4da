"""The scan that makes a ``VideoFrames``: saved results first, then the other files, with a progress bar."""

import contextlib
import sys
import threading
import warnings
from collections.abc import Callable, Iterator

from torchdata_ext._system import resources
from torchdata_ext.datapipes._video import scan_cache
from torchdata_ext.datapipes._video.catalogue import NOT_SCANNED
from torchdata_ext.datapipes._video.scan import Scan
from torchdata_ext.datapipes._video.scan_processes import scan_each

_PROGRESS_AFTER_S = 2.0
_REDRAW_S = 0.5
_REDRAW_IN_A_LOG_S = 5.0
_CALLER = 3  # the stack level of whoever makes the dataset
_SKIP_HINT = 'Pass on_error="skip" to leave out every such file.'


def scan_all(paths: list[str], *, skip: bool, cache: str | None) -> tuple[list[Scan], dict[str, str]]:
    """Return a scan for each path, and by path why each skipped file cannot be read."""
    distinct = list(dict.fromkeys(paths))
    stamps = {path: scan_cache.stamp(path) for path in distinct} if cache else {}
    saved = {}
    if cache:
        try:
            saved = scan_cache.load(cache)
        except scan_cache.DamagedError as error:
            message = f"The saved scan {cache} is damaged ({error}). The videos are scanned and saved again."
            warnings.warn(message, stacklevel=_CALLER)
    scans = {path: saved[path].scan for path in stamps if path in saved and saved[path].stamp == stamps[path]}
    missing = [path for path in distinct if path not in scans]
    reasons: dict[str, str] = {}
    outcomes = scan_each(missing, resources.cpu_share() if len(missing) > 2 else 1)
    try:
        with contextlib.closing(outcomes), _progress(len(missing)) as advance:
            for path, outcome in outcomes:
                if isinstance(outcome, Scan):
                    scans[path] = outcome
                elif skip:
                    reasons[path] = str(outcome)
                else:
                    raise _with_hint(outcome) if len(distinct) > 1 else outcome
                advance()
    finally:  # also after an error or Ctrl-C, so that the next run goes on from here
        new = {
            path: scan_cache.SavedScan(stamp, scans[path])
            for path in missing
            if path in scans and (stamp := stamps.get(path))
        }
        if cache and new:
            _save(cache, new)
    skipped = {path: reasons[path] for path in missing if path in reasons}
    if not scans:
        raise ValueError(f"None of the {len(paths)} videos can be read. The first: {skipped[paths[0]]}")
    if skipped:
        warnings.warn(
            f"{len(skipped)} of {len(distinct)} videos cannot be read and give no items; the dataset's "
            f"`skipped` lists them. The first: {next(iter(skipped.values()))}",
            stacklevel=_CALLER,
        )
    return [scans.get(path, NOT_SCANNED) for path in paths], skipped


def _with_hint(error: OSError | ValueError) -> OSError | ValueError:
    if isinstance(error, OSError):
        return OSError(error.errno, f"{error.strerror}. {_SKIP_HINT} The file", error.filename)
    error.args = (f"{error} {_SKIP_HINT}",)
    return error


def _save(cache: str, entries: dict[str, scan_cache.SavedScan]) -> None:
    try:
        scan_cache.add(cache, entries)
    except OSError as error:
        warnings.warn(
            f"The scan could not be saved ({error}), so the next run will repeat it. Give a scan_cache in a "
            "folder that can be written to.",
            stacklevel=_CALLER + 1,
        )


@contextlib.contextmanager
def _progress(total: int) -> Iterator[Callable[[], object]]:
    """Give a function to call after each file. A bar appears only if the scan is long."""
    try:
        from tqdm import tqdm
    except ImportError:  # PyAV was installed without the extra
        yield lambda: None
        return

    class Bar(tqdm):
        """A bar without tqdm's thread and its lock for processes, which would fix the start method."""

        monitor_interval = 0

    Bar.set_lock(threading.RLock())
    redraw_s = _REDRAW_S if sys.stderr is not None and sys.stderr.isatty() else _REDRAW_IN_A_LOG_S
    with Bar(
        total=total,
        desc="Scanning videos",
        unit="file",
        delay=_PROGRESS_AFTER_S,
        mininterval=redraw_s,
        miniters=1,
    ) as bar:
        yield bar.update
