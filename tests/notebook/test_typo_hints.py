"""Help, hints for typos, and the habits of %timeit and %time."""

import ast
import copy

import pytest
from pytest import approx

import nbtime
from nbtime.notebook.parsing.line import OPTIONS
from nbtime.notes import Code, code_of
from tests.zoo import MS

START = "ran = []\nx = 2\ndef f(*args):\n    ran.append(args)\n    cost(5)\n    return 1"


@pytest.mark.parametrize("magic", OPTIONS)
def test_every_way_to_ask_for_help_prints_it_and_runs_nothing(notebook, magic):
    notebook.run(START)
    for form in ["%{} --help", "%{} -h", "%%{} --help", "%%{} -h\n", "%%{} -r 3 -h\nf()"]:
        run = notebook.run(form.format(magic))
        assert all(f"  {flag} " in run.printed for flag in OPTIONS[magic])
        assert "::" not in run.printed and run.outputs == []
    assert notebook.names["ran"] == []


HINTS = {
    "%optime --mem f(x)": "did you mean --memory?",
    "%optime --mem (f(x))": "did you mean --memory?",
    "%optime --mem": "did you mean --memory?",
    "%optime --max_call 3 f(x)": "did you mean --max-call?",
    "%optime --max_call=3 f(x)": "did you mean --max-call 3?",
    "%optime --budget2 f(x)": "did you mean --budget 2?",
    "%optime -n=5 f(x)": "did you mean -n 5?",
    "%%optime -n=5\nf(x)": "did you mean -n 5?",
    "%optime -n1r1 f(x)": "did you mean -n 1 -r1?",
    "%optime -memory f(x)": "did you mean --memory?",
    "%optime --Memory f(x)": "did you mean --memory?",
    "%optime -N 5 f(x)": "did you mean -n?",
    "%optime --repeat 5 f(x)": "did you mean -r?",
    "%optime --quiet f(x)": "did you mean -q?",
    "%optime -vt f(x)": "did you mean -v t?",
    "%optime -help": "did you mean --help?",
    "%optime \u2013memory f(x)": "not a hyphen; did you mean --memory?",
    "%%optime \u2014once\nf(x)": "not a hyphen; did you mean --once?",
    "%optime \u2212n 5 f(x)": "did you mean -n?",
    "%optime --zzz f(x)": "%optime --help lists",
    "%%optime memory\nf(x)": "did you mean --memory?",
    "%optime f(x) --memory": "--memory is an option, and options go before the code",
    "%optime f(x) --max-call 3": "options go before the code",
    "%optime f(x) -n 5  # it's slow": "options go before the code",
    "%optime f(x) -q": "options go before the code",
    "%optime f(x) --bytes": "options go before the code",
    "%optime f(x) --mem": "did you mean --memory? Options go before the code",
    "lines = []\n%optime f(x) --lines": "options go before the code",
    "%%optime\n--memory\nf(x)": "options go on the first line, after %%optime",
    "%%optime\n-n 5 -r 3\nf(x)": "options go on the first line",
    "%%optime\nf(x) --ops": "options go on the first line",
    "%%optime\nn=1..8\nf(n)": "n=1..8 goes on the first line",
    "%optime --backward f(x)": "it belongs to %modeltree",
    "%optime --backwards f(x)": "--backward belongs to %modeltree",
    "%modeltree -n5 f(x)": "-n belongs to %optime. Here -r sets",
    "%modeltree f(x) --cold": "belongs to %optime",
    "%optime\nf(x)": "start the cell with %%optime",
    "%modeltree --backward\nf(x)": "start the cell with %%modeltree",
    "%optime n=1..8\nf(n)": "start the cell with %%optime",
    "%optime n=1..8 f(n)": "start the cell with %%optime",
    "%optime n=[1, 2] f(n)": "start the cell with %%optime",
    "%optime n=[1, 2]\nf(n)": "start the cell with %%optime",
    "%optime x=[1, 2]\n# optime: a\nf(x)": "start the cell with %%optime",
    "%optime f(x)  # optime: a": "starts with %%optime",
    "%%optime f(x)\n\n": "%optime with one %",
    "# a comment\n%%optime -r 3\nf(x)": "must be the first line of its cell",
    "%%optime y = 2\nf(y)": "set-up there above a line '# optime:'",
    "%%optime import math\nf(x)": "set-up there above a line '# optime:'",
    "%%optime y=2; z=3\nf(y)": "set-up there above a line '# optime:'",
    "%optime -s 'y = 2' f(y)": "set-up goes in a %%optime cell",
    "%optime -p4 f(x)": "use -o",
    "%optime -qp 4 f(x)": "use -o",
    "%optime -t f(x)": "always reads the wall clock",
    "%%optime -c\nf(x)": "For CPU time use %time",
    "%optime --no-raise-error f(x)": "--once",
    "%optime -x +": "SyntaxError on line 1",
}


def test_each_typo_gets_its_hint_before_any_code_runs(notebook):
    notebook.run(START)
    said = {cell: notebook.refusal(cell) for cell in HINTS}
    assert {cell: text for cell, text in said.items() if HINTS[cell] not in text} == {}
    assert notebook.names["ran"] == []


def test_a_minus_before_a_variable_stays_code(notebook):
    notebook.run(f"{START}\nh = n = q = t = mem = lines = 3")
    for code in [
        *["-x", "--x", "-h", "-t", "--mem", "-n * 2", "-n + 2", "-q ** 2", "-abs (x)", "x -q"],
        *["x --lines", "-t -q", "o = 1; x -o", "lambda r: x -r", "x  # --once", "'a --ops'"],
    ]:
        assert notebook.result(f"%optime -q --once {code}").source == code
    cell = "%%optime -q --once r=[1]\no = 1\n# optime:\n-o -r\n'''\n--memory\n'''"
    assert notebook.result(cell).to_records()[0]["error"] is None
    assert isinstance(notebook.attempt("%optime x -p").error, NameError)
    assert notebook.result("%optime -q -n1 -r2 y=[1, 2]\ny = 3").source == "y=[1, 2]"


def test_a_bare_tuple_is_still_one_value_and_says_so(notebook):
    sweep = notebook.result("%%optime -q batch=1,2,4\ncost(sum(batch))")
    assert sweep.axes == {"batch": ["1×2×4"]} and "batch=[1,2,4]" in sweep.notes[0]
    assert "batch=[1,2,4]" in notebook.attempt("%%optime batch=1,2,4\ncost(batch + 1)").printed
    assert notebook.result("%%optime -q batch=(1,2,4)\ncost(sum(batch))").notes == []


@pytest.mark.parametrize("axis", ["", "n=[1]"])
def test_a_marker_named_after_modeltree_still_runs_as_a_comment_and_says_so(notebook, axis):
    cell = f"%%modeltree -q -r1 {axis}\nm = Layer(2)\n# modeltree: a\nm(torch.ones(1))"
    first = notebook.result(cell).notes[0]
    assert first.startswith("Line 3 is only a comment") and first.endswith("write '# optime: a'.")
    notes = notebook.result(cell.replace("\n# modeltree: a", "  # modeltree: a")).notes
    assert Code.NOT_A_MARKER not in map(code_of, notes)


def test_one_sample_of_one_call_points_to_once(notebook):
    (note,) = notebook.result("%optime -n1 -r1 cost(5)").notes
    assert code_of(note) is Code.RAN_TWICE and "--once" in note
    assert notebook.result("%optime -n1 -r1 --once cost(5)").notes == []


def test_the_shells_ast_transformers_reach_every_section(notebook):
    class Double(ast.NodeTransformer):
        def visit_Constant(self, node):
            return ast.Constant(42) if node.value == 21 else node

    notebook.shell.ast_transformers.append(Double())
    cell = "%%optime -q\na = 21\n# optime-each\nb = 21\n# optime:\ncost(a + b + 21)"
    assert notebook.result(cell).median == approx(126 * MS)


def test_timeits_attributes_name_ours():
    timing = nbtime.Timing(samples=[1.0, 2.0])
    ours = {"average": "mean", "best": "min", "worst": "max", "timings": "samples"}
    for theirs, name in (ours | {"loops": "number", "compile_time": "first_call"}).items():
        with pytest.raises(AttributeError, match=rf"use \.{name}"):
            getattr(timing, theirs)
        assert hasattr(timing, name)
    assert not hasattr(timing, "mediann") and copy.deepcopy(timing) == timing


def test_unloading_takes_the_helpers_away(notebook):
    cleanups = notebook.shell.input_transformers_cleanup
    count = len(cleanups)
    notebook.run("%unload_ext nbtime")
    assert len(cleanups) == count - 1 and notebook.shell.find_line_magic("%optime") is None


def test_a_flag_that_took_the_code_and_an_axis_with_dashes_are_named(notebook):
    assert "--budget took 'a@a' as its value" in notebook.refusal("%optime --budget a@a")
    assert "write n=8..16" in notebook.refusal("%%optime --n=8..16\ncost(n)")


@pytest.mark.parametrize("word, is_noted", [("optme", True), ("optim", False), ("time", False)])
def test_a_misspelt_marker_gets_a_note_and_a_plain_word_none(notebook, word, is_noted):
    notes = notebook.result(f"%%optime -q\n# {word}: a\ncost(1)").notes
    assert (Code.NOT_A_MARKER in map(code_of, notes)) == is_noted


def test_a_set_up_under_a_marker_is_said_not_to_be_shared(notebook):
    def notes(cell):
        return [n for n in notebook.result(cell).notes if code_of(n) is Code.NOT_SHARED]

    notebook.run("ms = 1")
    cell = "%%optime -q\n# optime: setup\n{}\ncost(ms)\n# optime: b\ncost(ms)"
    (note,) = notes(cell.format("ms = 5"))
    assert note.startswith("'b' does not see the ms that 'setup' assigns")
    assert notes(cell.format("ms = ms + 1")) == notes(cell.format("[ms for ms in ()]")) == []
