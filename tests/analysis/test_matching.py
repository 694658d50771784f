import pytest
import torch
from torch import nn

import nbtime
from nbtime.notes import Code
from tests.zoo import Calls, Layer

pytestmark = pytest.mark.usefixtures("clock")
X = torch.ones(1)


class Other(Layer):
    pass


def profile(model, **options):
    return nbtime.profile(lambda: model(X), repeat=4, **options)


def changes(comparison):
    """The modules below the model, each as (path, earlier path, earlier type, verdict)."""
    columns = ("path", "before_path", "before_type", "verdict")
    return {tuple(r[name] for name in columns) for r in comparison.to_records() if r["path"]}


def test_an_inserted_module_is_added_and_the_rest_are_matched():
    net = nn.Sequential(Layer(1), Other(2), Layer(50))
    before = profile(net)
    net.insert(1, nn.Dropout())
    comparison = profile(net, vs=before)
    assert changes(comparison) == {
        ("0", None, None, "same"),
        ("1", None, None, "added"),
        ("2", "1", None, "same"),
        ("3", "2", None, "same"),
    }
    assert ".3 (was 2)" in comparison._repr_html_()


def test_a_removal_among_modules_of_one_type_at_any_depth():
    inner = nn.Sequential(Layer(1), Layer(5), Layer(2))
    block = Calls(lambda self, x: self.mlp(x), mlp=inner)
    net = nn.Sequential(Other(3), block)
    before = profile(net)
    del net[0], inner[1]
    assert changes(profile(net, vs=before)) == {
        ("0", None, None, "removed"),
        ("0", "1", None, "faster"),
        ("0.mlp", "1.mlp", None, "faster"),
        ("0.mlp.0", "1.mlp.0", None, "same"),
        ("1.mlp.1", None, None, "removed"),
        ("0.mlp.1", "1.mlp.2", None, "same"),
    }


@pytest.mark.parametrize("place", range(3))
def test_a_replaced_module_keeps_its_place_and_is_marked(place):
    net = nn.Sequential(Layer(2), Layer(2), Layer(2))
    before = profile(net)
    net[place] = Other(9)
    comparison = profile(net, vs=before)
    assert changes(comparison) == {
        (str(i), None, "Layer", "slower") if i == place else (str(i), None, None, "same")
        for i in range(3)
    }
    assert "Other (was Layer)" in repr(comparison)


def test_modules_that_trade_times_keep_their_places():
    before = profile(nn.Sequential(Layer(1), Layer(9)))
    assert changes(profile(nn.Sequential(Layer(9), Layer(1)), vs=before)) == {
        ("0", None, None, "slower"),
        ("1", None, None, "faster"),
    }


def test_numbers_with_gaps_are_names():
    net = nn.Sequential(Layer(2), Layer(2), Layer(2))
    assert changes(profile(net[1:], vs=profile(net))) == {
        ("0", None, None, "removed"),
        ("1", None, None, "same"),
        ("2", None, None, "same"),
    }


def test_backward_in_one_tree_only_earns_a_note():
    net = Layer(2, 3)
    forward, both = profile(net), profile(net, backward=True)

    def notes(*trees):
        return [n[:16] for n in nbtime.compare(*trees).notes if n.code is Code.BACKWARD_DIFFERS]

    assert notes(forward, both) == ["Only the later t"]
    assert notes(both, forward) == ["Only the earlier"]
    assert notes(both, both) == notes(forward, forward) == []
