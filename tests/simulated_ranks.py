"""Gathering from many ranks in one process. Only the wire is left out."""

import contextlib
import dataclasses
import pickle
import random
from unittest import mock

from torch import distributed

import nbtime
from nbtime.analysis import gathering


@contextlib.contextmanager
def job(size):
    from torch.testing._internal.distributed.fake_pg import FakeStore

    distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=size)
    try:
        yield
    finally:
        distributed.destroy_process_group()


def sent_by(results):
    """What each rank would put on the wire."""
    return [pickle.dumps(gathering.as_sweep(result, len(results))) for result in results]


def receive(own, sent):
    def all_gather_object(parcels, parcel, group):
        parcels[:] = map(pickle.loads, [pickle.dumps(parcel), *sent[1:]])

    with job(len(sent)), mock.patch.object(distributed, "all_gather_object", all_gather_object):
        return nbtime.gather(own)


def gathered(results):
    return receive(results[0], sent_by(results))


def jittered(tree, seed, slow=None, by_s=0.0, noise=0.03):
    """Another rank's tree: each row a little different in each run, and one perhaps slower."""
    draw, rows, below = random.Random(seed), [], {}
    for row in reversed(tree.rows):
        extra = by_s if row.name == slow else 0.0
        runs = [time * draw.gauss(1, noise) + extra for time in row.self_samples]
        own = sum(runs) / len(runs) if runs else None
        total = (own or 0.0) + below.get(row.key, 0.0)
        below[row.parent_key] = below.get(row.parent_key, 0.0) + total
        rows.append(dataclasses.replace(row, self_samples=runs, self_s=own, total_s=total))
    return dataclasses.replace(tree, rows=rows[::-1])
