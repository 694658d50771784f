"""Saving one result, in the format that the suffix names."""

from nbtime.render.files import figure_files, pages, table_files, targets, trace
from nbtime.render.views.blocks import Selection
from nbtime.render.views.timeline import timeline_in
from nbtime.results import stored
from nbtime.results.base import PathLike, Result


def save(result: Result, path: PathLike, selection: Selection, caption: bool = True) -> None:
    target = targets.check(path)
    suffix = target.suffix.lower()
    content: str | bytes
    if suffix in targets.FIGURES:
        content = figure_files.content(result, selection, caption, suffix)
    elif target.name.lower().endswith(targets.TRACE_ENDING) and (timeline := timeline_in(result)):
        content = trace.dumps(timeline)
    elif suffix == ".json":
        content = stored.dumps(result)
    elif suffix == ".html":
        content = pages.result_page(result, selection)
    else:
        content = table_files.content(result, selection, caption, suffix)
    targets.write(target, content)
