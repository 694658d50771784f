"""Reuse of freed memory. The page faults are real, and move the fake clock."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from pytest import approx

import nbtime
from nbtime.capture.core.session import Undo
from nbtime.tuning import heap
from nbtime.tuning.heap import is_supported
from tests.tuning.planted import Planted, images, rows
from tests.zoo import MS

pytestmark = pytest.mark.skipif(not is_supported(), reason="needs glibc's malloc")


@pytest.fixture(autouse=True)
def real_heap(clock, malloc_is_left_alone):
    if not faults_in_again():
        pytest.skip("large tensors have few page faults here")
    # Earlier tests leave free blocks that are large enough to reuse.
    with (
        mock.patch.object(heap, "is_supported", is_supported),
        heap.Heap(Undo())._free_blocks_taken(),
    ):
        yield


def faults_in_again(nbytes=2**31):
    before = heap.page_faults()
    torch.empty(nbytes, dtype=torch.uint8)[: 10_000 * 4096 : 4096].zero_()
    return heap.page_faults() - before > 5000


def tune(gain=0.5, allocates=lambda active: True, **options):
    """A call costs 10 ms, and 20 more if a 40 MB tensor has to be faulted in."""

    def costs(active):
        has_faults = allocates(active) and faults_in_again(10_000 * 4096)
        return 10 * (gain if "channels-last" in active else 1) + 20 * has_faults

    model, x = Planted(costs).eval(), images()
    return nbtime.tune(lambda: model(x), only="channels-last", budget=4, **options)


def test_the_gain_from_reuse_is_shown_apart_from_the_changes(tmp_path):
    tuning = tune()
    assert (tuning.before_s, tuning.reuse_s, tuning.after_s) == approx((30 * MS, 10 * MS, 5 * MS))
    assert (tuning.speedup, rows(tuning)["channels-last"].speedup) == approx((6, 2))
    assert tuning.kept == ["channels-last"] and len(tuning.to_records()) == 12
    assert "mallopt" in tuning.code
    assert "+ reuse of freed memory 10.0 ms 3.00×" in " ".join(repr(tuning).split())
    tuning.save(tmp_path / "tuning.md")
    table = (tmp_path / "tuning.md").read_text()
    assert table.startswith("30.0 ms → 5.00 ms, 6.00× faster") and "reuse of freed memory" in table
    tuning.save(tmp_path / "tuning.json")
    assert nbtime.load(tmp_path / "tuning.json").reuse_s == tuning.reuse_s


def test_a_change_that_alone_has_page_faults_comes_with_the_settings():
    tuning = tune(allocates=lambda active: "channels-last" in active)
    assert "mallopt" in tuning.code
    assert (tuning.speedup, tuning.reuse_s) == approx((2, 10 * MS))


def test_code_without_page_faults_gets_no_settings():
    tuning = tune(allocates=lambda active: False)
    assert tuning.kept == ["channels-last"] and "mallopt" not in tuning.code
    assert tuning.reuse_s is None and "reuse of freed memory" not in repr(tuning)


def test_with_nothing_kept_the_time_as_written_has_its_page_faults():
    tuning = tune(gain=1)
    assert (tuning.code, tuning.speedup, tuning.before_s) == ("", 1.0, approx(30 * MS))
    assert "3.00× faster if malloc keeps freed memory" in repr(tuning)


def test_the_settings_can_be_skipped():
    tuning = tune(allocates=lambda active: "channels-last" not in active, skip="malloc")
    assert tuning.kept == ["channels-last"] and "mallopt" not in tuning.code


def test_a_heap_that_may_not_grow_still_gives_the_settings(monkeypatch):
    monkeypatch.setattr(heap.Heap, "is_full", True)
    tuning = tune()
    assert "mallopt" in tuning.code and tuning.speedup == approx(2)


def test_another_thread_is_timed_as_it_is():
    with ThreadPoolExecutor(1) as pool:
        tuning = pool.submit(tune, allocates=lambda active: "channels-last" not in active).result()
    assert tuning.kept == ["channels-last"] and "mallopt" not in tuning.code


_FRESH = """
import nbtime, torch
from nbtime.capture.core import session
from nbtime.tuning import heap
from tests import zoo
from tests.tuning.test_heap import faults_in_again, tune
session.clock = zoo.FakeClock()
zoo.spend = session.clock.advance
def has_faults():
    return [faults_in_again(10_000 * 4096) for _ in range(12)][-1]
start, code = heap._end(), tune().code
for _ in range(4):  # A small object may keep one reserve in the heap, which later tunings reuse.
    tune()
    assert heap._end() - start < 1.9 * heap.MAX_KEPT, "each tuning took more address space"
assert has_faults(), "tuning changed the allocator"
exec(code[: code.index("# Store")], {})
assert not has_faults(), "the settings did nothing"
again = tune()
assert again.kept and "mallopt" not in again.code, "the settings were offered twice"
assert not has_faults(), "tuning undid the settings"
end, kept = heap._end(), []
for step in range(200):  # Small tensors stay, between ever larger ones.
    large = torch.empty(2**26 + step * 2**20, dtype=torch.uint8)
    kept += [torch.empty(25_000) for _ in range(3)]
assert heap._end() - end <= 1.1 * heap.MAX_KEPT, "the settings let the heap grow without limit"
"""


def test_only_the_pasted_code_changes_the_allocator():
    done = subprocess.run([sys.executable, "-c", _FRESH], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
