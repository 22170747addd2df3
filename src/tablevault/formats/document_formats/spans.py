"""Keep each value of a table in its column, where cells span rows or columns."""

MAX_SPAN = 1000  # as in browsers
_LONGEST_REPEATED = 200


def repeated(text: str) -> str:
    """What the rows below show for a cell that spans them. A long one is a page's layout, and not a value."""
    return " ".join(text.split()) if len(text) <= _LONGEST_REPEATED else ""


class Grid:
    """Collects a table's rows, for formats that have a placeholder where a cell from above goes on."""

    def __init__(self) -> None:
        self._above: list[str] = []
        self._row: list[str] = []
        self._used = 0

    def skip(self, columns: int) -> None:
        self._row += [""] * min(columns, MAX_SPAN)

    def add(self, text: str, columns: int = 1, *, continues: bool = False) -> None:
        text = " ".join(text.split())
        if continues and not text and len(self._row) < len(self._above):
            text = repeated(self._above[len(self._row)])
        self._row.append(text)
        self._used = len(self._row)
        self.skip(columns - 1)

    def end_row(self) -> str:
        line = "\t".join(self._row[: self._used])
        self._above, self._row, self._used = self._row, [], 0
        return line
