"""A file that timed code overwrites or deletes goes back. New and appended files are named."""

import builtins
import contextlib
import gzip
import io
import itertools
import logging.handlers
import os
import pickle
import queue
import shutil
import tarfile
import tempfile
import threading
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from os import remove
from pathlib import Path

import numpy
import pandas
import pytest
import torch
from torch import nn

import nbtime
from nbtime.capture.state.files import backups, writers
from nbtime.notes import Code
from tests.capture.state.deep import files_in
from tests.zoo import cost

pytestmark = pytest.mark.usefixtures("clock")
X = torch.ones(2)
POOL = ThreadPoolExecutor(1)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The working folder, with a file `a.npy` and a folder `run`. No backup is left behind."""
    for name in ("work/run/inner", "temporary"):
        (tmp_path / name).mkdir(parents=True)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    monkeypatch.chdir(tmp_path / "work")
    for name in ("a.npy", "run/b", "run/inner/c"):
        Path(name).write_text(f"the earlier {name}")
        os.utime(name, (1e9, 1e9))
    yield tmp_path / "work"
    assert not list((tmp_path / "temporary").glob("nbtime*"))


def measure(function, **options):
    return nbtime.measure(lambda: [cost(5), function()], **{"number": 1, "repeat": 2, **options})


def write(opened, data=b"new"):
    with opened as file:
        file.write(data)


def through_a_descriptor(path):
    descriptor = os.open(path, os.O_WRONLY)
    os.write(descriptor, b"new")
    os.close(descriptor)


def atomically(path):
    with tempfile.NamedTemporaryFile(dir=".", delete=False) as file:
        pickle.dump(1, file)
    os.replace(file.name, path)


def through_a_link(path):
    os.symlink(path, "link")
    Path("link").write_text("new")
    os.unlink("link")


def on_a_thread(path):
    (thread := threading.Thread(target=torch.save, args=(X, path))).start()
    thread.join()


def safetensors(path):
    pytest.importorskip("safetensors.torch").save_file({"x": X}, path)


WRITERS = {
    "open": lambda path: write(open(path, "wb")),  # noqa: SIM115
    "in place": lambda path: write(open(path, "r+b")),  # noqa: SIM115
    "append, then overwrite": lambda path: [write(open(path, m)) for m in ("ab", "wb")],  # noqa: SIM115
    "pathlib": lambda path: Path(path).write_text("new"),
    "FileIO": lambda path: write(io.FileIO(path, "w")),
    "descriptor": through_a_descriptor,
    "truncate": lambda path: os.truncate(path, 2),
    "remove": lambda path: os.remove(path),
    "imported remove": lambda path: remove(path),
    "unlink": lambda path: Path(path).unlink(),
    "atomically": atomically,
    "link": through_a_link,
    "copy": lambda path: shutil.copy("run/b", path),
    "move": lambda path: shutil.move("run/b", path),
    "rmtree": lambda path: shutil.rmtree("run"),
    "folder for file": lambda path: [os.remove(path), os.rename("run", path)],
    "gzip": lambda path: write(gzip.open(path, "wb")),  # noqa: SIM115
    "tar": lambda path: tarfile.open(path, "w").close(),
    "zip": lambda path: zipfile.ZipFile(path, "a").close(),
    "numpy": lambda path: numpy.save(path, numpy.ones(2)),
    "tofile": lambda path: numpy.ones(2).tofile(path),
    "pandas": lambda path: pandas.DataFrame({"a": [1]}).to_csv(path),
    "torch": lambda path: torch.save(X, path),
    "torch, old format": lambda path: torch.save(X, path, _use_new_zipfile_serialization=False),
    "safetensors": safetensors,
    "thread": on_a_thread,
    "pool": lambda path: POOL.submit(torch.save, X, path).result(),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_a_file_is_restored(writer, folder):
    before, originals = files_in(folder), (builtins.open, os.remove, io.FileIO, remove)
    assert measure(lambda: WRITERS[writer]("a.npy")).notes == []
    assert files_in(folder) == before
    assert all(map(lambda a, b: a is b, originals, (open, os.remove, io.FileIO, remove)))
    measure(lambda: WRITERS[writer]("a.npy"), once=True, repeat=1)
    assert files_in(folder) != before


def test_writers_that_are_held_rather_than_named(folder):
    before, delete = files_in(folder), os.remove
    measure(lambda: delete("a.npy"))
    nbtime.timeit(lambda path, delete: [cost(200), delete(path)], "a.npy", os.remove)
    assert files_in(folder) == before and delete is os.remove


@pytest.mark.filterwarnings("ignore")
def test_a_scripted_model(folder):
    before, model = files_in(folder), torch.jit.trace(nn.Linear(2, 2), X)
    measure(lambda: torch.jit.save(model, "a.npy"))
    assert files_in(folder) == before


def test_a_file_that_is_open_already(folder):
    with open("a.npy", "r+") as file, open("log", "w+") as log:
        timing = measure(lambda: [file.seek(0), file.write("new"), log.write("x")])
    assert (Path("a.npy").read_text(), Path("log").read_text()) == ("the earlier a.npy", "xxx")
    assert Code.FILES_KEPT in [note.code for note in timing.notes]


def test_a_hard_link_and_a_symbolic_link_stay_links(folder):
    os.link("a.npy", "hard")
    os.symlink("run/b", "latest")
    measure(lambda: [torch.save(X, "a.npy"), os.remove("latest"), os.symlink("a.npy", "latest")])
    assert os.path.samefile("a.npy", "hard") and os.readlink("latest") == "run/b"
    assert Path("hard").read_text() == "the earlier a.npy"


def test_new_and_appended_files_stay_and_are_named(folder):
    def log():
        os.makedirs("logs/deep", exist_ok=True)
        torch.save(X, "logs/deep/x.pt"), torch.save(X, "new.pt")
        write(open("a.npy", "ab"), b"!")  # noqa: SIM115
        tempfile.TemporaryDirectory().cleanup()

    (note,) = measure(log).notes
    assert (note.code, note.topic) == (Code.FILES_KEPT, "logs, new.pt, a.npy")
    assert Path("a.npy").read_text() == "the earlier a.npy!!!" and torch.load("new.pt").all()


def test_code_that_cannot_make_its_file_twice(folder):
    numbers = itertools.count()
    timing = measure(lambda: [os.mkdir("out"), Path(f"{next(numbers)}.txt").touch()])
    assert len(timing.samples) == 2 and Path("out").is_dir()
    assert {path.stem for path in folder.glob("*.txt")} == {"0", str(next(numbers) - 1)}


def test_a_log_that_is_open_already_is_named(folder):
    logger = logging.Logger("training")
    logger.addHandler(handler := logging.FileHandler("a.npy"))
    with contextlib.closing(handler), open("run/b", "a") as log:
        timing = measure(lambda: [logger.warning("loss"), log.write("loss")])
    assert [n.topic for n in timing.notes if n.code is Code.FILES_KEPT] == ["run/b, a.npy"]


def test_what_the_set_up_wrote_stays_for_its_variants(folder):
    before, seen = files_in(folder), set()

    def consume(_):
        cost(5), seen.add(Path("a.npy").read_text()), os.remove("a.npy")

    nbtime.sweep(
        dict.fromkeys("ab", consume), setup=lambda: Path("a.npy").write_text("set-up"), repeat=2
    )
    assert seen == {"set-up"} and files_in(folder) == before


@pytest.mark.parametrize("writer", ["torch", "remove", "rmtree", "thread"])
@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_past_the_limit_nbtime_stops_before_the_write(writer, folder, monkeypatch):
    monkeypatch.setattr(backups, "MAX_BYTES", 10)
    before, model = files_in(folder), nn.BatchNorm1d(2)

    def careless():
        model(torch.randn(3, 2))
        with contextlib.suppress(Exception):
            WRITERS[writer]("a.npy")

    with pytest.raises(nbtime.UsageError, match=r"could overwrite .* at most 10 B .*--once"):
        measure(careless)
    assert files_in(folder) == before and model.num_batches_tracked == 0


def test_a_save_that_is_still_under_way_at_the_end(folder):
    before = files_in(folder)
    with ThreadPoolExecutor(1) as pool:
        measure(lambda: pool.submit(lambda: [time.sleep(0.05), torch.save(X, "a.npy")]))
    assert files_in(folder) == before


@pytest.mark.parametrize("is_fed_by_the_code", [False, True])
def test_a_thread_that_was_running_already(is_fed_by_the_code, folder):
    jobs, done = queue.Queue(), threading.Semaphore(0)

    def serve():
        while jobs.get():
            Path("a.npy").write_text("theirs")
            done.release()

    (thread := threading.Thread(target=serve)).start()
    globals()["HIDDEN"] = jobs
    put = jobs.put if is_fed_by_the_code else lambda job: globals()["HIDDEN"].put(job)
    try:
        measure(lambda: [put(1), done.acquire()])
    finally:
        jobs.put(None)
        thread.join()
    assert (Path("a.npy").read_text() == "theirs") != is_fed_by_the_code


def test_caches_and_rotating_logs_are_left_alone(folder, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(folder / "run"))
    handler = logging.handlers.RotatingFileHandler("a.npy", backupCount=1)
    timing = measure(lambda: [Path("run/b").write_text("cached"), handler.doRollover()])
    handler.close()
    assert (timing.notes, Path("run/b").read_text(), Path("a.npy").read_text()) == (
        [],
        "cached",
        "",
    )


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_writes_unwatched_and_searches_no_modules(folder, monkeypatch):
    """The search would add 10 ms to the start of each loader worker."""
    searches, search = [], writers._places_in_modules
    monkeypatch.setattr(writers, "_places_in_modules", lambda: searches.append(1) or search())

    def fork():
        searches.clear()
        if not (child := os.fork()):
            with open("a.npy", "w") as file:
                file.write("the child's")
            os._exit(len(searches) + len(writers._listeners))
        assert os.waitpid(child, 0)[1] == 0

    measure(fork)
    assert Path("a.npy").read_text() == "the child's"
