"""Several results in one HTML or PDF file."""

from collections.abc import Iterable, Mapping

from nbtime.errors import UsageError
from nbtime.render.export import portable, sections, targets
from nbtime.render.export.pdf import pdf_report
from nbtime.render.views.blocks import Selection
from nbtime.results.base import PathLike, Result


def write(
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
