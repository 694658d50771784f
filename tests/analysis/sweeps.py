"""Sweeps made from a formula."""


def line(variant, cost, sizes=(1, 2, 4, 8, 16, 32), **columns):
    return [{"n": n, "variant": variant, "median_s": cost(n), **columns} for n in sizes]
