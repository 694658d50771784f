"""Saving one result, in the format that the suffix names."""

from nbtime.errors import UsageError
from nbtime.render.export import portable, rank_traces, sections, table_files, targets, trace
from nbtime.render.plots import figures
from nbtime.render.views.blocks import Selection
from nbtime.render.views.timeline import timeline_in
from nbtime.results import stored
from nbtime.results.base import PathLike, Result


def _refuse_layout(selection: Selection, suffix: str) -> None:
    """Raises if an argument that is only for figures and tables was given.

    Those two accept each other's arguments, so that one set serves both.
    """
    given: dict[str, object]
    given = {"size": selection.size, "columns": selection.columns, "unit": selection.unit}
    given |= {"xlabel": selection.xlabel, "ylabel": selection.ylabels or None}
    given |= {"scale": selection.scale, "A list of kinds": selection.kinds or None}
    for name, value in given.items():
        if value is not None:
            raise UsageError(f"{name} is for figures and tables; leave it out for a {suffix} file.")


def save(result: Result, path: PathLike, selection: Selection, caption: bool = True) -> None:
    """Writes the file. Every format but .json holds only the slice that `selection` shows."""
    result = portable.of(result)
    if rank_traces.is_folder(result, path):
        return rank_traces.write_folder(sections.on_show(result, selection), path)
    target = targets.check(path)
    suffix = target.suffix.lower()
    if suffix in (".json", ".html"):
        _refuse_layout(selection, suffix)
    shown = sections.on_show(result, selection)
    content: str | bytes
    if suffix in targets.FIGURES:
        content = figures.file_content(shown, selection, caption, suffix)
    elif target.name.lower().endswith(targets.TRACE_ENDING) and (timeline := timeline_in(shown)):
        content = (
            rank_traces.dumps(shown) if rank_traces.timelines(shown) else trace.dumps(timeline)
        )
    elif suffix == ".json":
        content = stored.dumps(result)
    elif suffix == ".html":
        content = sections.result_page(shown, selection)
    else:
        content = table_files.content(shown, selection, caption, suffix)
    targets.write(target, content)
