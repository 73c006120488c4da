"""What ``diagnose()`` returns, and how it shows at a prompt and in a notebook."""

import dataclasses
import textwrap

from torchdata_ext._report import notebook

_WRAPPER = textwrap.TextWrapper(100, "  ", "    ", break_long_words=False, break_on_hyphens=False)


@dataclasses.dataclass(frozen=True)
class Finding:
    """One problem that ``diagnose()`` found, with its evidence and the change that should fix it."""

    cause: str  # a stable name that programs can test for
    summary: str
    evidence: str
    change: str  # any later lines are code to paste

    def __str__(self) -> str:
        change, *code = self.change.split("\n")
        details = map(_WRAPPER.fill, (f"Evidence: {self.evidence}", f"Change: {change}"))
        return "\n".join((self.summary, *details, *(f"  {line}" for line in code)))

    def _repr_html_(self) -> str:
        return Diagnosis([self])._repr_html_()


class Diagnosis(tuple[Finding, ...]):
    """The findings that ``diagnose()`` returns, the most costly first; a healthy loader has none."""

    def __repr__(self) -> str:
        return "\n\n".join(map(str, self)) or "No findings."

    def _repr_html_(self) -> str:
        if not self:
            return notebook.notes([repr(self)])
        header = ["Cause", "Finding", "Evidence", "Change"]
        return notebook.table(header, map(dataclasses.astuple, self), text_columns=range(len(header)))
