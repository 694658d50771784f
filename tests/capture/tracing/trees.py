"""The two ways to get a tree, and a short way to read one."""

import nbtime
from tests.zoo import MS, rows


def traced(model, run):
    return nbtime.profile(lambda: run(model), repeat=3)


def decorated(model, run):
    nbtime.decorate(model)
    run(model)
    nbtime.reset(model)
    run(model)
    return nbtime.tree(model)


def column(tree, *names):
    return {path: tuple(row[name] for name in names) for path, row in rows(tree).items()}


def in_ms(tree, *columns):
    columns = [f"{column}_s" for column in columns]
    found = [tuple(round(step[column] / MS, 3) for column in columns) for step in tree.steps]
    return [values[0] for values in found] if len(columns) == 1 else found
