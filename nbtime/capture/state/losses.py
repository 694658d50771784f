"""The notes on what code changed and nbtime did not put back."""

from collections.abc import Iterable, Sequence

from nbtime import units
from nbtime.capture.runtime import private_state
from nbtime.capture.state import records, tensors
from nbtime.capture.state.memory import Memory
from nbtime.capture.state.reach import Found
from nbtime.capture.state.records import Record
from nbtime.capture.state.snapshot import Snapshot
from nbtime.notes import Code, Note

MAX_NAMES = 20
#: A longer way to an object is named by the variable that it starts from.
MAX_NAME = 60
_SENTENCES = {
    Code.LOST: "Could not be put back: {}. These were written where nbtime could not copy them "
    "first, and keep those writes.",
    Code.WRITTEN_IN_PLACE: "Written in place: {}. Each call sees the last one's values, and they "
    "are not put back.",
    Code.NOT_PUT_BACK: "Changed and not put back: {}.",
    Code.UNEXAMINED: "Too large or too unusual to check for changes: {}.",
    Code.LAZY_MODULES: "Lazy modules were initialised by the first call, and stay so: {}.",
}


def name_of(record: Record, found: Found) -> str | None:
    """The object, or its one attribute that changed. None if nothing that matters did."""
    name = found.name
    if isinstance(record, records.Attributes):
        changed = [n for n in record.changed_names() if n not in private_state.COMPILERS_MARKS]
        if not changed:
            return None
        name += f".{changed[0]}" if len(changed) == 1 else ""
    name = name if len(name) <= MAX_NAME else found.root
    return name.replace("<function>", "the function").replace("<each>", "each")


def summary_of(names_by_root: dict[str, dict[str, None]]) -> list[str]:
    """A few names stand as they are, and more as the variable that they are all in."""
    return [
        name
        for root, names in names_by_root.items()
        for name in (names if len(names) <= 2 else [root])
    ]


class Losses:
    def __init__(self) -> None:
        self._names: dict[Code, dict[str, dict[str, None]]] = {code: {} for code in _SENTENCES}

    def _add(self, code: Code, found: Found, name: str | None) -> None:
        if name is not None:
            self._names[code].setdefault(found.root, {})[name] = None

    def add(self, snapshot: Snapshot) -> None:
        """Call it once the snapshot has been restored."""
        for record in snapshot.lost:
            self._add(Code.LOST, snapshot.records[record], snapshot.records[record].name)
        for record in snapshot.changed(_unowned(snapshot)):
            found = snapshot.records[record]
            if isinstance(record, Memory):
                self._add(Code.WRITTEN_IN_PLACE, found, name_of(record, found))
            elif not found.is_from_setup:
                self._add(Code.NOT_PUT_BACK, found, name_of(record, found))
        for root, found in snapshot.unexamined.items():
            if not found.is_from_setup:
                self._add(Code.UNEXAMINED, found, root)

    def notes(self, lazy_modules: Sequence[str]) -> list[Note]:
        named = {code: summary_of(by_root) for code, by_root in self._names.items()}
        named[Code.LAZY_MODULES] = list(lazy_modules)
        listings = {code: units.listing(names, MAX_NAMES) for code, names in named.items() if names}
        return [Note(code, _SENTENCES[code].format(text), text) for code, text in listings.items()]


def _unowned(snapshot: Snapshot) -> Iterable[Record]:
    """Without the count of writes, which rises also for a write that changes nothing."""
    kept = (record for record in snapshot.records if record not in snapshot.owned)
    return (record for record in kept if not isinstance(record, tensors.Version))
