"""What a report says, apart from how a format sets it. All text here is printable, and none is escaped yet."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from copy import copy
from itertools import compress

from memest.report.text import elide_path, printable

CODE_COLUMNS = ("options", "line", "code")  # by their headers; a format with fonts sets them as code
PROSE_COLUMNS = (*CODE_COLUMNS, "note")  # on a narrow page, these go under their row


class Table:
    def __init__(
        self,
        headers: Sequence[str],
        rows: Iterable[Sequence[str]],
        align: str,
        *,
        total: Sequence[str] = (),
        marked: int = -1,
        short_names: Sequence[str] = (),
    ) -> None:
        self.headers = headers  # none for a list of facts
        self.rows = [[printable(cell) for cell in row] for row in rows]
        self.align = align  # l or r for each column
        self.total = total
        self.marked = marked  # the row of the peak
        # Given for a table of layers, whose cells a narrow page cuts rather than wraps.
        self.short_names = [printable(name) for name in short_names]

    def without_empty_columns(self) -> Table:
        return self.with_columns([any(column) for column in zip(*self.rows)])

    def with_columns(self, kept: Sequence[bool]) -> Table:
        rows = (list(compress(row, kept)) for row in self.rows)
        headers, align, total = (list(compress(each, kept)) for each in (self.headers, self.align, self.total))
        return Table(headers, rows, "".join(align), total=total, marked=self.marked, short_names=self.short_names)

    def shortens_names(self, name_width: int) -> bool:
        return bool(self.short_names) and any(len(row[0]) > name_width for row in self.rows)

    def rows_within(self, name_width: int | None) -> list[list[str]]:
        """If any layer's name is wider than this, every row shows the end of its short name instead."""
        if name_width is None or not self.shortens_names(name_width):
            return self.rows
        return [[elide_path(name, name_width), *row[1:]] for name, row in zip(self.short_names, self.rows)]

    def marked_rows(self, mark: str, name_width: int | None = None) -> list[Sequence[str]]:
        """The rows and the total, for a format that can mark the peak only in words."""
        rows: list[Sequence[str]] = [*self.rows_within(name_width)]
        if self.marked >= 0:
            name, *rest = rows[self.marked]
            rows[self.marked] = [name + mark, *rest]
        return [*rows, self.total] if self.total else rows


class Section:
    def __init__(
        self,
        title: str = "",
        *,
        lead: Iterable[str] = (),
        table: Table | None = None,
        notes: Iterable[str] = (),
        items: Iterable[str] = (),
        code: str = "",
        alert: bool = False,
    ) -> None:
        self.title = printable(title)
        self.lead = [printable(text) for text in lead]  # paragraphs above the table
        self.table = table
        self.notes = [printable(text) for text in notes]  # paragraphs below it
        self.items = [printable(text) for text in items]  # a bulleted list
        self.code = [printable(line) for line in code.splitlines()]  # lines that keep their layout
        self.alert = alert  # a format with colours makes it stand out

    def first(self, count: int) -> Section:
        """With only the first rows of its table, or else the first items of its list."""
        section = copy(self)
        if self.table:
            section.table = Table(self.table.headers, self.table.rows[:count], self.table.align)
        else:
            section.items = self.items[:count]
        return section

    def last_lines(self, count: int) -> Section:
        section = copy(self)
        section.code = self.code[-count:]
        return section

    def __bool__(self) -> bool:
        return bool(self.lead or self.table or self.notes or self.items or self.code)
