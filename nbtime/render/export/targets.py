"""Checking where a file may go, and writing it so that a failure leaves the old one whole."""

import os
import shutil
import uuid
from collections.abc import Iterable, Sequence
from pathlib import Path

from nbtime.errors import UsageError
from nbtime.results.base import PathLike

FIGURES = (".png", ".svg", ".pdf")
SUFFIXES = (*FIGURES, ".csv", ".md", ".tex", ".html", ".json")
#: A name that ends so gets a result's timeline, if it has one, in the Chrome trace format.
TRACE_ENDING = ".trace.json"


def check(path: PathLike, suffixes: Sequence[str] = SUFFIXES) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"A path to save to must be text or a Path, not {type(path).__name__}.")
    target = Path(os.path.expanduser(path))
    try:
        if target.suffix.lower() not in suffixes:
            problem = f"its suffix must be one of {' '.join(suffixes)}"
        elif "\0" in str(target):
            problem = "a path cannot hold a null character"
        elif not target.parent.is_dir():
            problem = f"the folder {target.parent} does not exist"
        elif target.is_dir():
            problem = "it is a folder"
        elif not all(os.access(p, os.W_OK) for p in (target.parent, target) if p.exists()):
            problem = "there is no permission to write there"
        else:
            return target.absolute()
    except OSError as error:
        problem = str(error.strerror).lower()
    raise UsageError(f"Cannot save to {os.fspath(path)!r}: {problem}.")


def checked(paths: PathLike | Iterable[PathLike] | None) -> list[Path]:
    if isinstance(paths, Iterable) and not isinstance(paths, str):
        return list(map(check, paths))
    return [] if paths is None else [check(paths)]


def write(target: Path, content: str | bytes) -> None:
    target = target.resolve()
    draft = target.with_name(f".nbtime-{uuid.uuid4().hex}.tmp")
    try:
        draft.write_bytes(content.encode(errors="replace") if isinstance(content, str) else content)
        if target.exists():
            shutil.copymode(target, draft)
        os.replace(draft, target)
    finally:
        draft.unlink(missing_ok=True)
