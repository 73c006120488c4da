"""Loaders that take turns within one measured process, so that a drift in the machine hits all alike."""

from collections.abc import Callable, Iterable
from statistics import median
from typing import TypeVar

_Result = TypeVar("_Result")


def take_turns(
    players: dict[str, Callable[[], _Result]], turns: int, warm_up: bool = True
) -> dict[str, list[_Result]]:
    """Call each player once in every turn, back and forth. The results of a turn to warm up are dropped."""
    skipped = 1 if warm_up else 0
    results: dict[str, list[_Result]] = {name: [] for name in players}
    for turn in range(skipped + turns):
        for name in reversed(players) if turn % 2 else players:
            results[name].append(players[name]())
    return {name: each[skipped:] for name, each in results.items()}


def median_ratio(values: Iterable[float], references: Iterable[float]) -> float:
    """The median of the turns' ratios."""
    return median(value / reference for value, reference in zip(values, references, strict=True))
