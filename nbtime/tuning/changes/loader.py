"""DataLoader workers, and pinned memory.

Persistent workers are not offered. They shuffle differently from the second epoch on, and they
keep their copy of the dataset, so later changes to it would go unseen.
"""

from collections.abc import Iterator

from nbtime import units
from nbtime.capture.core import machine
from nbtime.tuning import edits
from nbtime.tuning.changes.base import Change, require
from nbtime.tuning.edits import Edit
from nbtime.tuning.workload import Workload

#: Workers that wait for a disk or a network need no core of their own.
WORKERS_PER_CORE, MAX_WORKERS = 4, 16


class Loader(Change):
    name, part, saving = "loader", "data", 0.9

    def edits(self, workload: Workload) -> Iterator[Edit]:
        has_batches = workload.shares["data"] > 0
        why = "the code reads an iterator that already exists: tune a loop over the loader"
        require(workload.loaders, why if has_batches else "the code reads no DataLoader")
        loaders, pins = workload.named(workload.loaders), workload.device.type == "cuda"
        if loaders:
            require(
                not any(one.persistent_workers for one in loaders.values()),
                "its workers persist, so their number is fixed",
            )
            targets, template = list(loaders), "{{0}}.num_workers = {count}"
            if any(loader.prefetch_factor is None for loader in loaders.values()):
                template += "\n{{0}}.prefetch_factor = 2"
            if pins and not all(loader.pin_memory for loader in loaders.values()):
                template += "\n{{0}}.pin_memory = True"
        else:
            targets, template = (
                list(workload.training_arguments),
                "{{0}}.dataloader_num_workers = {count}",
            )
            require(targets, "the code builds its DataLoader itself: try num_workers there")
        present = max(loader.num_workers for loader in loaders.values() or workload.loaders)
        most = min(WORKERS_PER_CORE * machine.usable_cores(), MAX_WORKERS)
        counts = [count for count in (2, 4, 8, 16) if present < count <= most]
        require(counts, f"it already has {units.plural(present, 'worker')}")
        for count in counts:
            yield Edit(
                f"{count} loader workers",
                f"Load batches in {count} processes while the model works, as "
                f"DataLoader(..., num_workers={count}) does. They change only their own copies of "
                "the dataset.",
                edits.for_each(
                    workload.names, "each_loader", targets, template.format(count=count)
                ),
                None if count == counts[0] else ("kept",),
                starts_slowly=True,
            )
