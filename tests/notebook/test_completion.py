"""The Tab key on a magic's line."""

import pytest
from IPython.core.completer import provisionalcompleter

from nbtime.notebook import completion


def completed(notebook, text):
    """The last word, as each completion would leave it."""
    with provisionalcompleter():
        found = list(notebook.shell.Completer.completions(text, len(text)))
    return sorted({(text[: one.start] + one.text).split()[-1] for one in found})


FLAGS = {
    "%optime --bu": ["--budget"],
    "%optime --b": ["--budget", "--bytes"],
    "%modeltree --b": ["--backward", "--budget"],
    "%optime --max-": ["--max-call"],
    "%optime --he": ["--help"],
    "if True:\n    t = %optime -qo -n 5 --save {1/0}.csv --budget=2 --me": ["--memory"],
    "%%optime n=[1, 2] --li": ["--lines", "--live"],
    "%%modeltree --dep": ["--depth"],
}


@pytest.mark.parametrize("use_jedi", [True, False])
def test_flags_complete_and_code_still_does(notebook, use_jedi):
    notebook.shell.Completer.use_jedi = use_jedi
    notebook.run("bunny = 1")
    assert {text: completed(notebook, text) for text in FLAGS} == FLAGS
    assert {"-n", "--once"} <= set(completed(notebook, "%optime -"))
    for start in ["%optime f(x) ", "%optime -- ", "%optime -n ", "%%optime n=[1, ", "# %optime "]:
        assert "--budget" not in completed(notebook, f"{start}--bu"), start
    code = ["%optime bunn", "%optime --once bunn", "%optime -bunn", "%%optime --once\nbunn"]
    loaded = [completed(notebook, text) for text in code]
    completion.detach(notebook.shell)
    assert loaded == [completed(notebook, text) for text in code] and loaded[-1] == ["bunny"]


def test_unloading_removes_the_completion(notebook):
    notebook.shell.Completer.use_jedi = False
    notebook.run("%reload_ext nbtime")
    assert completed(notebook, "%optime --bud") == ["--budget"]
    notebook.run("%unload_ext nbtime")
    assert completed(notebook, "%optime --bud") == []
