"""Tables for a notebook. Whatever goes into them stays text: no markup, formula or control character."""

import html
from collections.abc import Container, Iterable, Sequence

# The classes keep MathJax from reading a text with dollar signs as a formula.
_NO_FORMULAS = ' class="tex2jax_ignore mathjax_ignore"'
_AS_TEXT = f' style="text-align:left;vertical-align:top;white-space:pre-wrap"{_NO_FORMULAS}'


def printable(text: str) -> str:
    """Replace what cannot be printed, since a name can hold escape sequences or any bytes."""
    return "".join(character if character.isprintable() else "?" for character in text)


def table(header: Sequence[str], rows: Iterable[Sequence[str]], text_columns: Container[int]) -> str:
    """The other columns hold numbers, which a notebook aligns to the right."""

    def row(cells: Sequence[str], tag: str) -> str:
        inner = (f"<{tag}{_AS_TEXT * (n in text_columns)}>{_escaped(c)}</{tag}>" for n, c in enumerate(cells))
        return f"<tr>{''.join(inner)}</tr>"

    body = "".join(row(cells, "td") for cells in rows)
    return f"<table><thead>{row(header, 'th')}</thead><tbody>{body}</tbody></table>"


def notes(lines: Iterable[str]) -> str:
    return f"<p><span{_NO_FORMULAS}>{'<br/>'.join(map(_escaped, lines))}</span></p>"


def _escaped(text: str) -> str:
    return "\n".join(html.escape(printable(line)) for line in text.split("\n"))
