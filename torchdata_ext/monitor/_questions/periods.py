"""Why does the step wait every few steps?"""

import statistics

import numpy as np

from torchdata_ext.monitor._questions.figures import EpochFigures

_LEAST_REPEATS = 3
_LONGEST = 64
_CORRELATION = 0.4
_NEARLY_AS_GOOD = 0.7  # a multiple of the period correlates as well, and by chance better
_UNEVEN = 0.7  # the waits' deviation, over their mean


def period_of(waits: list[float]) -> int | None:
    """After how many steps long waits come again, if they do."""
    lags = range(2, min(_LONGEST, len(waits) // _LEAST_REPEATS) + 1)
    if not lags:
        return None
    # One very long wait must not hide the others.
    series = np.minimum(waits, np.sort(waits)[-_LEAST_REPEATS])
    if not series.std() > _UNEVEN * series.mean():
        return None
    series -= series.mean()
    alike = {lag: series[lag:] @ series[:-lag] / (series @ series) for lag in (1, *lags)}
    peaks = [lag for lag in lags if alike[lag] > max(alike[lag - 1], _CORRELATION)]
    best = max((alike[lag] for lag in peaks), default=0.0)
    tops = (lag for lag in peaks if alike[lag] >= max(alike.get(lag + 1, 0.0), _NEARLY_AS_GOOD * best))
    return next(tops, None)


def describe(epoch: EpochFigures, takes_turns: bool) -> tuple[str, str]:
    """Words for the summary and for the evidence, or nothing."""
    waits = list(epoch.clues.waits.copy())
    if (period := period_of(waits)) is None:
        return "", ""
    # Not ``np.median``, which imports a module. A fork in the meantime would inherit that module's lock.
    longest = statistics.median(max(waits[at : at + period]) for at in range(0, len(waits), period))
    evidence = f" Every {period} steps it waited about {1000 * longest:,.0f} ms."
    if not (takes_turns and period == epoch.counters.workers):
        return f" It does so every {period} steps.", evidence
    return (
        f" It does so every {period} steps, which is the number of workers.",
        f"{evidence} Each worker makes a whole batch and all finish together, so the loop uses up their "
        f"{period} batches and then waits for the next round.",
    )
