"""Graph breaks: the places where compiled code returns to Python."""

from dataclasses import dataclass, field
from pathlib import PurePath


@dataclass(frozen=True, kw_only=True)
class GraphBreak:
    #: A full path, or a cell's label such as `In[3]`. A saved file holds only the path's end.
    file: str = field(compare=False)
    line: int
    #: The line's text; empty if the source is not at hand.
    code: str = ""
    reason: str

    @property
    def place(self) -> str:
        return f"{PurePath(self.file).name}:{self.line}"
