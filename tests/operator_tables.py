"""Operator tables of one run, and rows with figures chosen by hand."""

import nbtime
from nbtime.results.operators import Operator
from nbtime.results.roofline import Ceiling

CEILING = Ceiling(
    device="cpu", dtype="float32", threads=2, flops_per_s=1e11, bytes_per_s=1e10, call_s=1e-6
)


def run_once(work):
    """Several times quicker than `nbtime.operators`."""
    return nbtime.measure(work, ops=True, once=True).operators


def row(op="aten::linear", side=8, **fields):
    usual = {"shapes": ((side, side),), "strides": ((side, 1),), "dtype": "float32", "axis": None}
    usual |= {"inplace": False, "model": "net", "module": "fc", "phase": "forward", "calls": 1}
    usual |= {"time_s": 2e-3, "flops": 1e8, "bytes": 1e6, "device": "cpu", "ceiling": CEILING}
    return Operator(op=op, **usual | fields)


def kernel(name, **fields):
    unknown = dict.fromkeys(["dtype", "flops", "bytes", "device", "ceiling"])
    return row(name, shapes=(), strides=(), flops_partial=True, **unknown | fields)
