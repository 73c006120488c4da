"""Chooses the cases of a cross product that `make test` runs. `make test-all` runs the others too."""

import collections
import itertools

STRENGTHS = {"each_value_once": 1, "pairwise": 2}


def _axes(item):
    """The case's value on each axis. The names of one `parametrize` are one axis, and so is a fixture."""
    values = dict(item.callspec.params)
    axes = []
    for mark in item.iter_markers("parametrize"):
        names = mark.args[0].replace(",", " ").split() if isinstance(mark.args[0], str) else mark.args[0]
        axes.append(tuple((name, id(values.pop(name))) for name in names))
    return axes + [((name, id(value)),) for name, value in values.items()]


def spare(cases, strength):
    """Those of a test's cases that are not needed for each `strength` values of different axes to meet."""
    meetings = {
        case: set(itertools.combinations(axes := _axes(case), min(strength, len(axes)))) for case in cases
    }
    missing, times_met = set().union(*meetings.values()), collections.Counter()

    def worth(case):
        return len(meetings[case] & missing), -sum(times_met[one] for one in meetings[case])

    while missing:
        met = meetings.pop(max(meetings, key=worth))
        missing -= met
        times_met.update(met)
    return list(meetings)
