"""Help, hints for typos, and the habits of %timeit and %time."""

import ast
import copy

import pytest
from IPython.core.magics.execution import TimeitResult
from pytest import approx

import nbtime
from nbtime.notebook.parsing import marker_warnings, sections
from nbtime.notebook.parsing.line import OPTIONS
from nbtime.notes import Code, code_of
from tests.shell import Notebook
from tests.zoo import MS

START = "ran = []\nx = 2\ndef f(*args):\n    ran.append(args)\n    cost(5)\n    return 1"


@pytest.mark.parametrize("magic", OPTIONS)
def test_every_way_to_ask_for_help_prints_it_and_runs_nothing(notebook, magic):
    notebook.run(START)
    for form in ["%{} --help", "%{} -h", "%%{} --help", "%%{} -h\n", "%%{} -r 3 -h\nf()"]:
        run = notebook.run(form.format(magic))
        assert all(f"  {flag} " in run.printed for flag in OPTIONS[magic])
        assert "::" not in run.printed and run.outputs == []
        assert run.printed.startswith(f"`%{magic} model(x)`")
        assert max(map(len, run.printed.splitlines())) <= 80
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
    "%%optime y = 2\nf(y)": "set-up above a line '# optime:'",
    "%%optime import math\nf(x)": "set-up above a line '# optime:'",
    "%%optime y=2; z=3\nf(y)": "set-up above a line '# optime:'",
    "%optime -s 'y = 2' f(y)": "set-up goes in a %%optime cell",
    "%optime -p4 f(x)": "use -o",
    "%optime -qp 4 f(x)": "use -o",
    "%optime -t f(x)": "always reads the wall clock",
    "%%optime -c\nf(x)": "For CPU time use %time",
    "%optime --no-raise-error f(x)": "--once",
    "%optime --once -n 2 -r 3 f(x)": "--once runs the code a single time: leave out -n and -r.",
    "%optime --once -r 3 f(x)": "leave out -r.",
    "%optime -n 0 f(x)": "-n must be a whole number",
    "%optime --max-call 0 f(x)": "--max-call must be a positive number",
    "%modeltree --once --compiled f(x)": "--compiled has to run the code several times",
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
    assert first.startswith("Line 3 is an ordinary comment") and first.endswith(
        "write '# optime: a'."
    )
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


def test_timeits_attributes_have_timeits_values():
    timing = nbtime.Timing(samples=[1.0, 2.0, 6.0], number=4)
    theirs = TimeitResult(4, 3, 1.0, 6.0, [4.0, 8.0, 24.0], 0.0, 3)
    for name in "average best worst timings all_runs loops repeat compile_time".split():
        assert getattr(timing, name) == getattr(theirs, name), name
    assert not hasattr(timing, "mediann") and copy.deepcopy(timing) == timing


def test_once_gives_the_codes_value_as_time_does(notebook):
    notebook.run(
        f"{START}\nv = %optime --once f() + 6\nw = %modeltree --once Layer(2)(torch.ones(3))"
    )
    assert (notebook.names["v"], notebook.names["w"].shape) == (7, (3,))
    run = notebook.run("%%optime --once\ny = f()\ny + 40")
    assert run.value == 41 and "41" in run.printed and "5.00 ms" in run.text
    assert isinstance(notebook.run("%optime --once -o f()").value, nbtime.Timing)
    for cell in ["%optime --once f('é');", "%optime --once y = f()", "%optime -r1 f()"]:
        assert notebook.run(cell).value is None
    assert notebook.run("%%optime --once --static n=[1, 2]\nf(n)").value is None


@pytest.mark.parametrize(
    "cell, advice",
    [
        ("%optime -r1 f", "f(...)"),
        ("%optime -r1 t.step", "t.step(...)"),
        ("%optime -r1 net.left", "net.left(...)"),
        ("%optime -r1 lambda: f(x)", "Write just f(x)."),
        ("%%optime -r1\ng = f\n# optime: a\ng\n# optime: b\nf()", "g(...)"),
        ("%%optime -r1\nloss = torch.ones(1)\nloss.backward\nf()", "loss.backward(...)"),
        ("%optime -r1 x", None),
        ("%optime -r1 ones.T", None),
        ("%optime -r1 ones.max(0).values", None),
    ],
)
def test_a_function_with_no_brackets_gets_a_hint(notebook, cell, advice):
    notebook.run(f"{START}\nt, net, ones = Training(), Branches(), torch.ones(2, 2)")
    notes = [
        note for note in notebook.result(cell.replace("-r1", "-n2 -r2")).notes if "never" in note
    ]
    assert [advice in note for note in notes] == ([True] if advice else [])


def test_modeltree_on_a_function_with_no_brackets_says_so(notebook):
    assert "Add brackets: f(...)" in notebook.refusal(f"{START}\n%modeltree -r1 f")


def test_hints_work_when_typed_after_only_load_ext(clock):
    with Notebook("%load_ext nbtime") as bare:
        assert bare.run("nbtime.decorate").value is nbtime.decorate
        bare.run("%reset -f")
        assert bare.run("t = %optime -qo -n1 -r2 1\nnbtime.last() is t").value
        bare.run("nbtime = 'mine'\n%optime -q -n1 -r2 1")
        assert bare.names["nbtime"] == "mine"


def test_a_line_magic_is_told_where_a_marker_can_go(notebook):
    notebook.run("loss = torch.ones(1, requires_grad=True).exp()")
    printed = notebook.attempt("%optime loss.backward()").printed
    assert "start the cell with %%optime" in printed and "a line '# optime:'" in printed


def test_unloading_takes_the_helpers_away(notebook):
    cleanups = notebook.shell.input_transformers_cleanup
    count = len(cleanups)
    notebook.run("%unload_ext nbtime")
    assert len(cleanups) == count - 1 and notebook.shell.find_line_magic("%optime") is None


def test_a_flag_that_took_the_code_and_an_axis_with_dashes_are_named(notebook):
    assert "--budget took 'a@a' as its value" in notebook.refusal("%optime --budget a@a")
    assert "write n=8..16" in notebook.refusal("%%optime --n=8..16\ncost(n)")


def test_a_comment_like_a_marker_gets_a_note_and_an_ordinary_one_none():
    def advice(comment, code="f()"):
        notes = marker_warnings.of(sections.split(f"x = 1\n{comment}\n{code}"))
        return notes[0].split("write ")[1][1:-2] if notes else None

    for (
        word
    ) in "optme optim Optmie opitme potime optimme ptime nbtime nb_time nbtim modeltre".split():
        assert advice(f"# {word}: fast") == advice(f"#{word} - fast") == "# optime: fast", word
        assert advice(f"# {word}-each") == "# optime-each", word
    for comment in ["# optime - fast", "# optime = fast", "# optime; fast", "# nbtime fast"]:
        assert advice(comment) == "# optime: fast", comment
    assert advice("# nbtime:") == advice("# nbtime") == "# optime:"
    for comment in [
        *["optimizer: Adam", "time: 3 ms", "uptime: 3 h", "optimize: later", "option: a", "opt: a"],
        *["runtime: 2", "optim step", "optim", "optim-related", "nbtime is used here", "model: a"],
    ]:
        assert advice(f"# {comment}") is None, comment
    assert advice("# optime: a") is advice("# optime-each\n# optime:") is None
    assert advice("# optim: Adam", "torch.optim.Adam(p)") is None


def test_a_set_up_under_a_marker_is_said_not_to_be_shared(notebook):
    def notes(cell):
        return [n for n in notebook.result(cell).notes if code_of(n) is Code.NOT_SHARED]

    notebook.run("ms = 1")
    cell = "%%optime -q\n# optime: setup\n{}\ncost(ms)\n# optime: b\ncost(ms)"
    (note,) = notes(cell.format("ms = 5"))
    assert note.startswith("'b' does not see the ms that 'setup' assigns")
    assert notes(cell.format("ms = ms + 1")) == notes(cell.format("[ms for ms in ()]")) == []
