"""A table as people read it, ready to be set as Markdown, LaTeX or a page of a report."""

from dataclasses import dataclass, field


@dataclass
class Column:
    heading: str
    cells: list[str]
    #: Words are set flush left and may wrap; figures are set flush right.
    is_words: bool = False
    #: A heading that it shares with its neighbours.
    group: str = ""
    #: Whether it says which row is which, and so is repeated where a wide table is continued.
    is_key: bool = False
    #: A narrow page goes without the columns of the highest rank first. It keeps those of rank 0.
    rank: int = 0
    #: Of those it keeps, the highest of these goes rather than the table be split. 0 never does.
    spare: int = 0
    #: What explains its cells, under the table.
    legend: list[str] = field(default_factory=list)


@dataclass
class Printed:
    columns: list[Column]
    #: The slice that all the rows belong to.
    title: str = ""
    findings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    conditions: str = ""


def legend(columns: list[Column]) -> list[str]:
    return list(dict.fromkeys(line for column in columns for line in column.legend))
