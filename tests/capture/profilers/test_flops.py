"""FLOPs are true, or unknown with every total above them labelled partial."""

import math
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils import flop_counter

import nbtime
from nbtime.capture.profilers.kineto.events import Kind, Operand, Span
from nbtime.capture.profilers.operators import calls, flop_count
from nbtime.notes import Code, code_of
from tests.operator_tables import run_once
from tests.zoo import rows

pytestmark = pytest.mark.usefixtures("clock")
A, B = torch.ones(6, 4), torch.ones(4, 5)


def counted(work):
    """The sum of a table's FLOPs, and whether it is partial."""
    table = run_once(work)
    is_partial = any(record["flops_partial"] for record in table.to_records())
    assert is_partial == (Code.PARTIAL_FLOPS in map(code_of, table.notes))
    return sum(row.flops or 0 for row in table.rows), is_partial


@pytest.mark.parametrize(
    "layer, shape, products",
    [
        (nn.Conv2d(8, 8, 3, padding=1, groups=8), (2, 8, 5, 5), 2 * 8 * 25 * 9),
        (nn.Conv1d(4, 6, 3, stride=2, dilation=2, groups=2), (3, 4, 11), 3 * 6 * 4 * 2 * 3),
        (nn.Conv3d(2, 4, 2, groups=2), (2, 3, 3, 3), 4 * 8 * 8),
        (nn.ConvTranspose2d(4, 6, 3, 2, output_padding=1, groups=2), (1, 4, 5, 5), 4 * 25 * 3 * 9),
    ],
)
@pytest.mark.parametrize("for_input, for_weight", [(True, True), (True, False), (False, True)])
def test_each_gradient_of_a_convolution_costs_one_forward(
    layer, shape, products, for_input, for_weight
):
    x = torch.ones(shape, requires_grad=for_input)
    layer.weight.requires_grad_(for_weight)
    expected = 2 * products * (1 + for_input + for_weight)
    assert counted(lambda: layer(x).sum().backward()) == (expected, False)


def test_complex_and_vector_products():
    a, b = A.cfloat(), B.cfloat()
    assert counted(lambda: a @ b) == (8 * 6 * 4 * 5, False)
    assert counted(lambda: (A @ A[0], torch.vdot(a[0], a[1]))) == (2 * 24 + 8 * 4, False)
    assert counted(lambda: torch.addbmm(A @ B, A[None], B[None])) == (2 * 240, False)


def test_a_product_under_vmap_counts_the_whole_batch():
    assert counted(lambda: torch.vmap(torch.dot)(A, A)) == (2 * 24, False)
    batch = A.expand(3, 6, 4)
    (row,) = (r for r in run_once(lambda: torch.vmap(lambda x: x @ B)(batch)).rows if r.flops)
    assert (row.flops, row.bytes) == (3 * 240, None)


def nested():
    return torch.nested.nested_tensor([A, A[:3]])


def quantized():
    return torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(4, 5)))


#: What makes the operand, and the work on it.
UNCOUNTABLE = {
    "coo": (A.to_sparse, lambda x: x @ B),
    "csr": (A.to_sparse_csr, lambda x: F.linear(x, B.T)),
    "sparse.mm": (A.to_sparse, lambda x: torch.sparse.mm(x, B)),
    "integer": (A.long, lambda x: x @ x.T),
    "quantized": (quantized, lambda layer: layer(A)),
    "padded": (nested, lambda x: x @ x.transpose(1, 2)),
    "fft": (A.clone, torch.fft.rfft),
    "factorization": (A.clone, torch.linalg.qr),
}


@pytest.mark.parametrize("kind", UNCOUNTABLE)
def test_what_cannot_be_counted_is_unknown(kind):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Torch calls these prototypes, or deprecated.
        make, work = UNCOUNTABLE[kind]
        x = make()
        assert counted(lambda: work(x)) == (0, True)


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_a_nested_linear_counts_its_real_rows():
    x = nested()
    assert counted(lambda: F.linear(x, B.T)) == (2 * 9 * 4 * 5, False)


def test_work_that_is_only_named_like_a_product_is_not_partial():
    image = torch.ones(1, 1, 4, 4)

    def work():
        return (F.interpolate(image, scale_factor=2, mode="bilinear"), A.resolve_conj().relu())

    assert counted(work) == (0, False)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
@pytest.mark.parametrize("options", [{}, {"num_layers": 2, "bidirectional": True, "bias": False}])
def test_recurrent_layers(kind, options):
    layer, x = kind(4, 8, **options), torch.ones(3, 2, 4, requires_grad=True)
    start = torch.ones(4 if options else 1, 2, 8, requires_grad=True)
    state = (start, start) if kind is nn.LSTM else start
    forward = 2 * 6 * sum(p.numel() for p in layer.parameters() if p.dim() == 2)
    assert counted(lambda: layer(x, state)[0].sum().backward()) == (3 * forward, False)


def test_cudnns_recurrent_layers():
    def operand(*shape):
        return Operand(shape, (1,) * len(shape), "float16", device="cuda:0")

    start = operand(3, 2, 4), (operand(32, 4), operand(32, 8), operand(32), operand(32))

    def flops(name, *rest):
        return flop_count.count(Span(name, Kind.OPERATOR, 0, 1, arguments=(*start, *rest))).flops

    forward = 2 * 6 * 32 * 12
    assert flops("aten::_cudnn_rnn", 4) == forward
    assert flops("aten::_cudnn_rnn_backward", 4, (True, True, True, True)) == 2 * forward
    assert flops("aten::_cudnn_rnn_backward", 4, (True, True, True, False)) == forward


def test_the_fused_encoder_layer():
    layer, x = nn.TransformerEncoderLayer(4, 2, 16, batch_first=True).eval(), torch.ones(3, 5, 4)
    (row,) = nbtime.operators(torch.no_grad()(lambda: layer(x))).rows
    expected = 2 * 15 * (4 * 16 + 2 * 4 * 16) + 2 * 2 * 15 * 5 * 4
    assert (row.op, row.flops) == ("aten::_transformer_encoder_layer_fwd", expected)


def test_attention_with_shared_heads():
    query, key = torch.ones(2, 4, 8, 16), torch.ones(2, 2, 6, 16)

    def work():
        return F.scaled_dot_product_attention(query, key, key, enable_gqa=True)

    assert counted(work) == (2 * 2 * (2 * 4 * 8 * 6 * 16), False)


@pytest.fixture
def library():
    with torch.library._scoped_library("mine", "DEF") as library:
        library.define("widen(Tensor x, int times=2, *, str mode='wide') -> Tensor")
        library.impl("widen", lambda x, times=2, mode="wide": x.repeat(1, times), "CPU")
        yield library
        flop_counter.flop_registry.pop(torch.ops.mine.widen, None)


def test_a_users_formula_gets_the_shape_of_the_result(monkeypatch):
    @torch.library.custom_op("mine_too::widen", mutates_args=())
    def widen(x: torch.Tensor, times: int = 2) -> torch.Tensor:
        return x.repeat(1, times)

    def formula(x_shape, *args, out_shape, **kwargs):
        return 7 * math.prod(out_shape)

    monkeypatch.setattr(flop_counter, "flop_registry", dict(flop_counter.flop_registry))
    widen.register_fake(lambda x, times=2: x.new_empty(len(x), 4 * times))
    assert counted(lambda: widen(A, 3)) == (0, True)
    flop_counter.register_flop_formula(torch.ops.mine_too.widen)(formula)
    assert counted(lambda: (widen(A, 3), widen(A))) == (7 * 6 * (12 + 8), False)


@pytest.mark.parametrize(
    "formula, expected",
    [
        (lambda shape, **_: math.prod(shape), (24, False)),
        (lambda shape, out_shape, **_: math.prod(out_shape or ()), (0, True)),
        (lambda shape, mode="wide", **_: 1 if mode == "wide" else 2, (0, True)),
        (lambda shape, **_: {}["fails"], (0, True)),
    ],
)
def test_a_formula_that_reads_what_is_not_known_gives_no_count(library, formula, expected):
    flop_counter.register_flop_formula(torch.ops.mine.widen)(formula)
    assert counted(lambda: torch.ops.mine.widen(A, mode="narrow")) == expected


@pytest.mark.parametrize("name, is_partial", [("triton_poi_0", True), ("Memcpy DtoD", False)])
def test_a_kernel_of_no_operator(name, is_partial):
    kernel = Span(name, Kind.KERNEL, 0, 1)
    assert calls.signature(kernel) == calls.Signature(name)
    assert flop_count.count(kernel)[:2] == (None, is_partial)


def test_every_total_above_an_uncounted_operator_is_partial():
    class Spectrum(nn.Module):
        def forward(self, x):
            return torch.fft.fft(x).real

    model = nn.Sequential(nn.Sequential(Spectrum()), nn.Linear(4, 5))
    tree = nbtime.profile(lambda: model(A), ops=True, repeat=2)
    figures = [(rows(tree)[p]["flops"], rows(tree)[p]["flops_partial"]) for p in ("", "0", "1")]
    assert figures == [(240, True), (None, True), (240, False)]
    (line,) = [line for line in repr(tree).splitlines() if line.startswith("▾ model")]
    assert "≥" in line and "The FLOPs of fft_fft cannot be counted" in repr(tree)
    (total,) = tree.operators.grouped("phase").to_records()
    assert (total["flops"], total["flops_partial"], total["efficiency"]) == (240, True, None)
    assert "≥240" in repr(tree.operators.grouped("phase"))


def test_a_sweep_notes_what_only_a_later_point_cannot_count():

    def work(n):
        return torch.fft.fft(A) if n == 2 else A @ B

    sweep = nbtime.sweep(work, axes={"n": [1, 2]}, ops=True, repeat=1, number=1)
    assert list(map(code_of, sweep.operators.notes)) == [Code.PARTIAL_FLOPS]


def test_the_dtype_is_what_the_work_ran_in():
    low, cell = A.bfloat16(), nn.GRUCell(4, 4)

    @torch.autocast("cpu", torch.bfloat16)
    def work():
        F.linear(A, B.T), torch.einsum("ij,jk", A, B), cell(A), F.mse_loss(low, low), A.relu()

    dtypes = {row.op.removeprefix("aten::"): row.dtype for row in nbtime.operators(work).rows}
    assert [dtypes[op] for op in ("linear", "einsum", "gru_cell")] == ["bfloat16"] * 3
    assert [dtypes[op] for op in ("mse_loss", "relu")] == ["float32"] * 2
