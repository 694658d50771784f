"""The state rule on a GPU: training goes on after a measurement as if there had been none."""

import pytest

import nbtime
from tests.gpu.jobs import JOBS, Job
from tests.zoo import assert_identical

MEASUREMENTS = {
    "timing": lambda step: nbtime.measure(step, repeat=3).notes,
    "tree": lambda step: nbtime.profile(step, repeat=3, ops=True, memory=True).notes,
}


@pytest.mark.parametrize("measurement", MEASUREMENTS)
@pytest.mark.parametrize("job", JOBS)
def test_training_goes_on_unchanged(cuda, job, measurement):
    expected, _ = Job(cuda, **JOBS[job]).train(lambda step: [])
    actual, notes = Job(cuda, **JOBS[job]).train(MEASUREMENTS[measurement])
    assert_identical(actual, expected)
    assert not [note for note in notes if "not restored" in note or "not be restored" in note]
