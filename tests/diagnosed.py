"""Runs a loader for its findings, and follows their advice as a user would."""

import re
import time


class Items:
    """A plain map-style dataset of a function's results."""

    def __init__(self, count, load):
        self.count, self.load = count, load

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.load(index)


def findings(loader, step_s=0.0, epochs=1):
    for _ in range(epochs):
        for _ in loader:
            time.sleep(step_s)
    return {finding.cause: finding for finding in loader.diagnose()}


def goes_with_the_advised_number(found, cause, diagnosed, argument="num_workers"):
    """A busy machine can make an estimate too low, and then the next diagnosis asks for more."""
    for _ in range(3):
        found = diagnosed(int(re.search(rf"{argument}(?:=| to )(\d+)", found[cause].change)[1]))
        if cause not in found:
            return True
    return False
