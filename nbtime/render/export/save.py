"""Saving a result or a report, in the format that the suffix names."""

from collections.abc import Iterable, Mapping

from nbtime.errors import UsageError
from nbtime.render.export import portable, rank_traces, sections, table_files, targets, trace
from nbtime.render.export.pdf import pdf_report
from nbtime.render.plots import figures
from nbtime.render.views.blocks import Selection
from nbtime.render.views.timeline import timeline_in
from nbtime.results import stored
from nbtime.results.base import PathLike, Result


def _refuse_layout(selection: Selection, suffix: str) -> None:
    """Raises if an argument that is only for figures and tables was given.

    Those two accept each other's arguments, so that one set serves both.
    """
    given = {"size": selection.size, "columns": selection.columns, "unit": selection.unit}
    for name, value in given.items():
        if value is not None:
            raise UsageError(
                f"{name} is for figures and tables; it cannot apply to a {suffix} file."
            )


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


def save_report(
    results: Result | Iterable[Result] | Mapping[str, Result], path: PathLike, title: str
) -> None:
    target = targets.check(path, (".html", ".pdf"))
    if isinstance(results, Mapping):
        named = [(str(name), result) for name, result in results.items()]
    else:
        listed = list(results) if isinstance(results, Iterable) else [results]
        named = [(f"{i}. {sections.kind_name(one)}", one) for i, one in enumerate(listed, 1)]
    for _, result in named:
        if not isinstance(result, Result):
            raise UsageError(f"A report holds nbtime results, not {type(result).__name__}.")
    if not named:
        raise UsageError("A report needs at least one result.")
    is_pdf = target.suffix.lower() == ".pdf"
    parts = [
        sections.section(name, portable.of(result), Selection(), for_pdf=is_pdf)
        for name, result in named
    ]
    document = pdf_report.document if is_pdf else sections.html_page
    targets.write(target, document(parts, title))
