import re

import pytest
from pytest import approx

import nbtime
from nbtime.notebook.parsing.line import OPTIONS
from tests.zoo import MS, assert_identical, rows


def test_the_card(notebook):
    run = notebook.run("a = torch.ones(2, 3)\n%optime cost(2); a.T")
    (output,) = run.outputs
    assert output["text/plain"].startswith("2.00 ms per call\nmedian of ")
    assert "a: 2×3 float32 → 3×2 float32" in output["text/html"]


@pytest.mark.parametrize("magic", OPTIONS)
def test_the_help_shows_every_option_and_examples(notebook, magic):
    text = notebook.shell.find_cell_magic(magic).__doc__
    assert set(re.findall(r"^\s+(--?[a-z-]+) ", text, re.MULTILINE)) == OPTIONS[magic]
    assert f"%%{magic}" in text


def test_each_call_starts_from_the_same_bindings(notebook):
    notebook.run("x = 1; seen = set()")
    notebook.run(
        "%%optime\nx = x + 1\ny: int = sum([x + i for i in range(2)])\nseen.add((x, y))\ncost(9)"
    )
    assert (notebook.names["x"], notebook.names["seen"], "y" in notebook.names) == (
        1,
        {(2, 5)},
        False,
    )
    notebook.run("%optime --once x = x + 1")
    assert notebook.names["x"] == 2


@pytest.mark.parametrize(
    "statement",
    [
        "del x",
        "import math as x",
        "def x(): pass",
        "class x: pass",
        "global x; x += 1",
        "[x := 5 for _ in 'a']",
        "sum = sum([x])",
        "bump()",
    ],
)
def test_any_way_of_assigning_is_undone(notebook, statement):
    notebook.run("x = 1\ndef bump():\n    global x\n    x += 1")
    notebook.run(f"%%optime -n2 -r2\n{statement}")
    assert (notebook.names["x"], "sum" in notebook.names) == (1, False)


def test_set_up_and_each_sections(notebook):
    notebook.run("log = []")
    timing = notebook.result(
        "%%optime -n2 -r2\nfrom operator import *\nlog.append('set-up'); cost(50); base = [1]\n"
        "# optime-each\nitems = list(base); cost(20)\n"
        "#OPTIME :\nlog.append(items.pop()); cost(neg(-2))"
    )
    assert notebook.names["log"] == ["set-up"] + [1] * 5
    assert timing.median == approx(2 * MS)
    assert not {"base", "items", "neg"} & set(notebook.names)


@pytest.mark.parametrize(
    "cell, arguments",
    [
        ('%optime -n1 -r1 f({"a": 1}, "b c", -1)  # note', ({"a": 1}, "b c", -1)),
        ("%optime -n1 -r1 f('$x {x}', '# optime: no')", ("$x {x}", "# optime: no")),
        ("%optime -r1 -n1 -f(größe)", (3,)),
        ("%optime -qn1 -r 1 -- -o + f(1)", (1,)),
        (
            "%%optime -n1 \\\n  -r1\r\n\r\n\r\nf('''\r\n# optime: text\r\n''')\r\n",
            ("\n# optime: text\n",),
        ),
    ],
)
def test_the_python_text_arrives_untouched(notebook, cell, arguments):
    notebook.run(
        "calls = []; größe = x = o = 3\ndef f(*args):\n    calls.append(args)\n    return 1"
    )
    notebook.run(cell)
    assert notebook.names["calls"] == [arguments] * 2


def test_the_line_form_sees_a_functions_locals(notebook):
    notebook.run("def f(ms):\n    t = %optime -qo ms = cost(ms) or [ms for _ in 'a']\n    return t")
    assert notebook.run("f(3).median").value == approx(3 * MS)


def test_storing_returning_and_quiet(notebook):
    run = notebook.run("%optime -o -v t cost(5)")
    assert run.value is notebook.names["t"] is nbtime.last()
    assert (len(run.outputs), run.printed) == (1, "")
    assert "5.00 ms" in notebook.run("t").printed
    assert notebook.run("%optime -q cost(5)").outputs == []


def test_only_the_first_runs_prints_and_displays_show(notebook):
    run = notebook.run("%%optime -q\nprint('once'); display('shown'); cost(5)")
    assert (run.printed, run.text) == ("once\n", "'shown'")


def test_an_error_shows_one_traceback_with_the_users_line_and_none_of_ours(notebook):
    run = notebook.attempt("%%optime\nx = 1\nx / 0\nx = 2")
    assert isinstance(run.error, ZeroDivisionError)
    assert re.search(r"-> 3 +x ?/ ?0", run.printed)
    assert run.printed.count("Traceback") == 1
    assert "nbtime" not in run.printed and "run_cell_magic" not in run.printed


def test_an_error_on_a_later_run_comes_with_a_hint(notebook):
    notebook.run("loss = torch.ones(1, requires_grad=True).exp()")
    printed = notebook.attempt("%optime loss.backward()").printed
    assert "second time" in printed and printed.count("# optime-each") == 1


@pytest.mark.parametrize(
    "cell, cause",
    [
        ("%optime", "no code"),
        ("%%optime\n# nothing", "no code"),
        ("%%optime\nawait f()", "await"),
        ("%optime --bugdet 2 cost(1)", "did you mean --budget"),
        ("%%optime --backward\npass", "belongs to %modeltree"),
        ("%%optime x = 3\npass", "neither an option nor an axis"),
        ("%%optime -n\npass", "needs a value"),
        ("%%optime -n x\npass", "needs a number"),
        ("%%optime -v 1x\npass", "variable name"),
        ("%%optime --once=1\npass", "takes no value"),
        ("%%optime\n1 +", "SyntaxError on line 2"),
        ("%%optime\nreturn 1", "outside function"),
        ("%%optime\n# optime each\npass", "looks like a marker"),
        ("%%optime\nif 1:\n    # optime: a\n    pass", "unindented"),
        ("%%optime\nf(\n# optime: a\n1)", "between top-level"),
        ("%%optime\n# optime: a\n1\n# optime: a\n2", "already a variant"),
        ("%%optime\n# optime-each\npass", "nothing to time"),
        ("%%optime\n# optime:\n1\n# optime-each\n2", "above the first '# optime:'"),
        ("%%optime n=0..8\npass", "above 0"),
        ("%%optime n=1..10**9:1\npass", "10,000"),
        ("%%optime n=iter(int,1)\npass", "endless"),
        ("%%optime n=[1, 2\npass", "not closed"),
        ("%%optime n=nope\npass", "NameError"),
        ("%%optime error=[1]\npass", "column"),
        ("%%optime --live\npass", "needs an axis"),
        ("%%optime --flops nope\npass", "--flops"),
        ("%%optime --save a.docx\n1 / 0", "suffix"),
        ("%%optime\n%optime pass", "inside another"),
        ("%%modeltree\n%optime pass", "inside another"),
        ("%modeltree 1 + 1", "%modeltree model(x)"),
        ("%modeltree --reset Layer()(torch.ones(1))", "decorated model"),
        ("%modeltree --vs 3 Layer()(torch.ones(1))", "earlier module tree"),
        ("m = Layer()\n%modeltree m", "nbtime.decorate(model)"),
    ],
)
def test_bad_input_gets_one_line_that_names_the_cause(notebook, cell, cause):
    assert cause in notebook.refusal(cell)


def test_other_magics_work_round_it_and_inside_it(notebook):
    assert notebook.result("%%time\n%optime cost(3)").median == approx(3 * MS)
    assert notebook.result("%%optime\nhere = %pwd\ncost(4)").median == approx(4 * MS)


def test_reloading_and_running_again_changes_nothing(notebook):
    notebook.run("t = Training()")
    before, medians = notebook.names["t"].state(), []
    for _ in range(3):
        notebook.run("%reload_ext nbtime")
        medians.append(notebook.result("%optime t.step()").median)
    assert medians == approx([20 * MS] * 3)
    assert_identical(notebook.names["t"].state(), before)
    assert (
        len(
            [c for c in notebook.shell.events.callbacks["pre_run_cell"] if "nbtime" in c.__module__]
        )
        == 1
    )


def test_variables_expand_in_option_values(notebook, tmp_path):
    notebook.names.update(folder=tmp_path, count=3)
    timing = notebook.result(
        "%optime -r $count --save {folder}/a.json --save '$folder/b c.csv' cost(5)"
    )
    assert nbtime.load(tmp_path / "a.json") == timing
    assert (len(timing.samples), (tmp_path / "b c.csv").exists()) == (3, True)


def test_a_failed_write_leaves_the_result_in_last(notebook, tmp_path, monkeypatch):
    def full_disk(*_):
        raise OSError("No space left on device")

    target = tmp_path / "a.csv"
    target.write_text("earlier")
    monkeypatch.setattr("os.replace", full_disk)
    assert "nbtime.last()" in notebook.refusal(f"%optime --save {target} cost(7)")
    assert nbtime.last().median == approx(7 * MS)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


def test_modeltree_on_a_statement_a_cell_and_a_decorated_model(notebook):
    notebook.run("net, x = Branches(), torch.ones(2)")
    assert rows(notebook.result("%modeltree --backward out = net(x)"))["left"]["backward_s"] == 4
    assert (
        rows(notebook.result("%%modeltree\nnet(x)['out'].sum().backward()"))[""]["model"] == "net"
    )
    assert "left" not in notebook.run("%modeltree --depth 0 net(x)").text.split("\n", 2)[2]
    notebook.run("nbtime.decorate(net); net(x); net(x)")
    assert (
        rows(notebook.result("%modeltree --samples 4 --reset net"))["left"]["per_sample_s"] == 1.5
    )
    assert notebook.result("%modeltree net").runs == 0
    assert "needs code to run" in notebook.refusal("%modeltree --backward net")


def test_vs_compares_with_an_earlier_tree(notebook):
    notebook.run(
        "net, x = Branches(), torch.ones(2)\n%modeltree -v before net(x)\nnet.left.forward_ms += 2"
    )
    top = notebook.result("%modeltree --vs before net(x)").to_records()[0]
    assert (top["path"], top["verdict"], top["self_change_s"]) == ("left", "slower", approx(2 * MS))


def test_memory_names_the_notebook_line_and_the_variable(notebook):
    log = notebook.result("%%optime --memory -r1\ncost(5)\nkept = torch.ones(4)").allocations
    (survivor,) = log.alive()
    assert survivor["holder"] == "kept"
    assert re.fullmatch(
        r"(In ?\[2\]|cell):3 in <module>: kept = torch.ones\(4\)", survivor["stack"]
    )


def test_a_terminal_gets_an_aligned_table(notebook):
    notebook.shell.display_formatter.active_types = ["text/plain"]
    run = notebook.run("%%optime n=[5, 100] --live\ncost(n)")
    assert run.outputs == []
    assert run.printed.splitlines()[-2][:12] == "  5  5.00 ms"
    assert run.printed.splitlines()[-1][:12] == "100   100 ms"


def test_a_counter_that_cannot_count_on_is_named(notebook):
    notebook.run("i = 0")
    (note,) = notebook.result("%%optime\ni += 1\ncost(50 if i % 4 == 0 else 5)").notes
    assert note.startswith("Every call starts from the same i,")
    cycle = "%%optime\ni = 0\nfor _ in range(4):\n    i += 1\n    cost(50 if i % 4 == 0 else 5)"
    assert notebook.result(cycle).notes == []
