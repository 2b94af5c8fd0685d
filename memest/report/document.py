"""What a report says, apart from how a format sets it. All text here is printable, and none is escaped yet."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from memest.report.text import printable


class Table:
    def __init__(
        self,
        headers: Sequence[str],
        rows: Iterable[Sequence[str]],
        align: str,
        *,
        total: Sequence[str] = (),
        marked: int = -1,
        elided: bool = False,
    ) -> None:
        self.headers = headers  # none for a list of facts
        self.rows = [[printable(cell) for cell in row] for row in rows]
        self.align = align  # l or r for each column
        self.total = total
        self.marked = marked  # the row of the peak
        self.elided = elided  # the first column holds layer names, which a narrow page cuts rather than wraps

    def marked_rows(self, mark: str) -> list[Sequence[str]]:
        """The rows and the total, for a format that can mark the peak only in words."""
        rows = [[row[0] + mark, *row[1:]] if index == self.marked else row for index, row in enumerate(self.rows)]
        return [*rows, self.total] if self.total else [*rows]


class Section:
    def __init__(
        self,
        title: str = "",
        *,
        lead: Iterable[str] = (),
        table: Table | None = None,
        notes: Iterable[str] = (),
        items: Iterable[str] = (),
    ) -> None:
        self.title = printable(title)
        self.lead = [printable(text) for text in lead]  # paragraphs above the table
        self.table = table
        self.notes = [printable(text) for text in notes]  # paragraphs below it
        self.items = [printable(text) for text in items]  # a bulleted list

    def __bool__(self) -> bool:
        return bool(self.lead or self.table or self.notes or self.items)
