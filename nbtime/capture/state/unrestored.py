"""The notes on what code changed and nbtime did not restore."""

import os
from collections.abc import Iterable

from nbtime import units
from nbtime.capture.state.files.backups import Backups
from nbtime.capture.state.reach import Found
from nbtime.capture.state.records import python_objects, tensors
from nbtime.capture.state.records.python_objects import Record
from nbtime.capture.state.snapshot import Snapshot
from nbtime.capture.torch_private import private_state
from nbtime.notes import Code, Note

MAX_NAMES = 20
#: A longer path to an object is named by the variable that it starts from.
MAX_NAME = 60
_SENTENCES = {
    Code.LOST: "Could not be restored: {}.",
    Code.NOT_PUT_BACK: "Changed and not restored: {}.",
    Code.FILES_KEPT: "The code created or appended to these files, which were kept: {}.",
    Code.UNEXAMINED: "Too large or too unusual to check, so any change to it stays: {}.",
    Code.LAZY_MODULES: "Lazy modules were initialised by the code, and stay initialised: {}.",
}


def name_of(record: Record, found: Found) -> str | None:
    """The name of the object, or of its one changed attribute. None if no change matters."""
    name = found.name
    if isinstance(record, python_objects.Attributes):
        changed = [n for n in record.changed_names() if n not in private_state.COMPILERS_MARKS]
        if not changed:
            return None
        name += f".{changed[0]}" if len(changed) == 1 else ""
    elif isinstance(record, python_objects.Variables) and found.value is None:
        name = ", ".join(record.changed_names()) or name
    elif isinstance(record, tensors.History):
        name = f"{name}.grad_fn"
    name = name if len(name) <= MAX_NAME else found.root
    return name.replace("<function>", "the function").replace("<each>", "each")


def summary_of(names_by_root: dict[str, dict[str, None]]) -> list[str]:
    """Up to two names for each variable; for more, the variable itself."""
    groups = (names if len(names) <= 2 else [root] for root, names in names_by_root.items())
    return [name for group in groups for name in group]


class Unrestored:
    def __init__(self) -> None:
        self._names: dict[Code, dict[str, dict[str, None]]] = {code: {} for code in _SENTENCES}
        self.lazy_modules: list[str] = []

    def _add(self, code: Code, found: Found, name: str | None) -> None:
        if name is not None:
            self._names[code].setdefault(found.root, {})[name] = None

    def add(self, snapshot: Snapshot, generators: Iterable[Record]) -> None:
        """Add what a restored snapshot left changed, and the generators that were not restored."""
        for found in filter(None, map(snapshot.records.get, snapshot.lost)):
            self._add(Code.LOST, found, found.name)
        for found in map(snapshot.records.__getitem__, generators):
            self._add(Code.NOT_PUT_BACK, found, f"{found.name} (another thread may be using it)")
        for record in snapshot.changed(r for r in snapshot.records if r not in snapshot.owned):
            found = snapshot.records[record]
            if not found.is_from_setup:
                self._add(Code.NOT_PUT_BACK, found, name_of(record, found))
        for root, found in snapshot.unexamined.items():
            if not found.is_from_setup:
                self._add(Code.UNEXAMINED, found, root)

    def add_files(self, backups: Backups) -> None:
        """Add the files that stay changed after the backups have been restored."""
        kept = map(_short_path, [*backups.new_paths(), *backups.appended_paths()])
        self._names[Code.FILES_KEPT].update((name, {name: None}) for name in kept)
        for path, copy in backups.lost.items():
            name = f"{_short_path(path)} (its earlier content is in {copy})"
            self._names[Code.LOST][name] = {name: None}

    def notes(self, has_trained: bool) -> list[Note]:
        named = {code: summary_of(by_root) for code, by_root in self._names.items()}
        named[Code.LAZY_MODULES] = self.lazy_modules
        listings = {code: units.listing(names, MAX_NAMES) for code, names in named.items() if names}
        sentences = dict(_SENTENCES)
        if has_trained:
            sentences[Code.FILES_KEPT] += " Do not resume from them: that training was undone."
        return [Note(code, sentences[code].format(text), text) for code, text in listings.items()]


def _short_path(path: str) -> str:
    """The path from the working folder, or else its last two parts, since notes get exported."""
    here = os.path.join(os.path.realpath(os.curdir), "")
    if path.startswith(here) and here != os.sep:
        return path.removeprefix(here)
    return os.path.join("…", *path.split(os.sep)[-2:])
