"""The text that ``explain()`` returns."""

import re

from torchdata_ext._report import notebook

_WRAPPED = re.compile(r"\n  (?=\S)")  # a long line goes on with two spaces, and a stage has four


class Explanation(str):
    """A ``str`` for the user to keep, which a notebook shows as a table of where each stage runs."""

    __slots__ = ()

    def __new__(cls, text: str) -> "Explanation":
        return super().__new__(cls, "\n".join(map(notebook.printable, text.split("\n"))))

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        return str, (str(self),)  # so that a pickle opens without this package

    def _repr_html_(self) -> str:
        rows: list[list[str]] = []
        for line in _WRAPPED.sub(" ", self).split("\n"):
            if line.startswith("    ") and rows:
                rows[-1][1] = f"{rows[-1][1]}\n{line.strip()}".lstrip()
            elif line.endswith(":"):
                rows.append([line.removesuffix(":"), ""])
            else:
                topic = re.match(r"([A-Z][a-z]*(?: [a-z]+)?): ", line)
                rows.append([topic[1], line[topic.end() :]] if topic else ["", line])
        return notebook.table(["Where", "What"], rows, text_columns=(0, 1))
