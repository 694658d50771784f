"""--compiled on a GPU: Triton kernels by module, CUDA graphs, and the state rule under both."""

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters

import nbtime
from nbtime.notes import Code
from tests.gpu.jobs import JOBS, Job
from tests.zoo import assert_identical


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


def layers(device):
    """The last product is four times the first's work."""
    model = nn.Sequential(nn.Linear(1024, 4096), nn.GELU(), nn.Tanh(), nn.Linear(4096, 4096))
    return model.to(device), torch.randn(8192, 1024, device=device, requires_grad=True)


def codes(tree):
    return {note.code for note in tree.notes}


@pytest.mark.parametrize("options", [{}, {"dynamic": True}], ids=["static", "dynamic"])
def test_device_time_goes_to_the_owners(cuda, options):
    eager, x = layers(cuda)
    model = torch.compile(eager, **options)
    model(x).sum().backward()
    graphs = counters["stats"]["unique_graphs"]
    tree = nbtime.profile(lambda: model(x), backward=True, compiled=True, repeat=10, timeline=True)
    print(tree)
    rows = {row.path: row for row in tree.rows}
    assert Code.NOT_INSTRUMENTED not in codes(tree)
    assert rows["3"].forward_s / rows["0"].forward_s == pytest.approx(4, rel=0.3)
    assert rows["3"].backward_s / rows["3"].forward_s == pytest.approx(2, rel=0.3)
    assert any({"model.1", "model.2"} <= set(row.owners) for row in tree.rows)
    assert tree.total_s == pytest.approx(tree.untraced_s, rel=0.05)
    assert any(span.module == "3" and span.track == str(cuda) for span in tree.timeline.rows)
    model(x).sum().backward()
    assert counters["stats"]["unique_graphs"] == graphs


def test_blocks_that_share_a_graph_keep_their_backward_on_autograds_thread(cuda):
    model = nn.Sequential(*(nn.Sequential(nn.Linear(4096, 4096), nn.ReLU()) for _ in range(3)))
    for block in model.to(cuda):
        block.compile()
    x = torch.randn(4096, 4096, device=cuda, requires_grad=True)
    tree = nbtime.profile(lambda: model(x), backward=True, compiled=True, repeat=10)
    times = [row.backward_s for row in tree.rows if row.type == "Linear"]
    assert times == pytest.approx([times[0]] * 3, rel=0.15) and times[0] > 0.15 * tree.total_s


def test_cuda_graphs_stay_one_row_and_say_so(cuda):
    eager, x = layers(cuda)
    model = torch.compile(eager, mode="reduce-overhead")
    with torch.no_grad():
        tree = nbtime.profile(lambda: model(x), compiled=True, repeat=5)
    assert [row.name for row in tree.rows] == ["model", "outside modules"]
    assert any(note.code is Code.NOT_INSTRUMENTED and "CUDA graphs" in note for note in tree.notes)
    assert Code.COMPILED_AGAIN not in codes(tree)


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
@pytest.mark.parametrize("job", ["bfloat16", "fused with a scaler"])
def test_training_goes_on_unchanged(cuda, job, mode):
    def look_inside(step):
        graphs = counters["stats"]["unique_graphs"]
        tree = nbtime.profile(step, repeat=3, compiled=True)
        assert counters["stats"]["unique_graphs"] == graphs
        assert (Code.COMPILED_AGAIN in codes(tree)) == (mode == "default")
        return tree.notes

    expected, _ = Job(cuda, compiled=mode, **JOBS[job]).train(lambda step: [])
    actual, notes = Job(cuda, compiled=mode, **JOBS[job]).train(look_inside)
    assert_identical(actual, expected)
    assert not [note for note in notes if "not restored" in note or "not be restored" in note]
