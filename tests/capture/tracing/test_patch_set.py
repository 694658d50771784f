"""`PatchSet` restores exactly what it found, when suspended and when undone."""

import inspect

import torch

from nbtime.capture.core.session import Undo
from nbtime.capture.hooks.patches import PatchSet


def test_every_kind_of_patch_is_suspended_undone_and_applied_again():
    class Base:
        inherited = "plain"

    class Child(Base):
        own = staticmethod(lambda: "plain")

    def function(x, *, y=2):
        return "plain"

    def state():
        return [Child.inherited, Child().own(), items.get("key", "plain"), function(1)]

    items, undo, members = {}, Undo(), dict(vars(Child))
    patches = PatchSet().add_attribute(Child, "inherited", "new").add_item(items, "key", "new")
    patches.add_attribute(Child, "own", lambda self: "new")
    patches.add_functions([(function, lambda call, args, kwargs: "new")])
    for _ in range(2):
        with undo.scope():
            patches.apply(undo)
            assert state() == ["new"] * 4 and str(inspect.signature(function)) == "(x, *, y=2)"
            patches.suspend()
            assert state() == ["plain"] * 4
            patches.resume()
            assert state() == ["new"] * 4
            undo.remove_hooks()  # As in a forked child. Unwinding then removes them again.
            assert state() == ["plain"] * 4
        assert (dict(vars(Child)), items, vars(function)) == (members, {}, {})
        assert function.__kwdefaults__ == {"y": 2}


def test_a_method_written_in_c_is_inherited_again():
    undo = Undo()
    with undo.scope():
        handlers = {(torch.Tensor, "item"): lambda call, args, kwargs: call(*args) + 1}
        PatchSet().add_methods(handlers).apply(undo)
        assert torch.ones(1).item() == 2
    assert torch.ones(1).item() == 1 and "item" not in vars(torch.Tensor)
