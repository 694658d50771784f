"""One of two ranks, of which the second is killed. Arguments: when, a shared file, and its rank."""

import os
import signal
import sys

from torch import distributed

import nbtime


def main(when, path, rank):
    distributed.init_process_group("gloo", init_method=f"file://{path}", rank=rank, world_size=2)
    calls = []

    def die(moment):
        if (rank, len(calls), moment) == (1, 3, when):
            os.kill(os.getpid(), signal.SIGKILL)

    def step():
        calls.append(1)
        die("inside")
        distributed.barrier()
        die("between")

    try:
        nbtime.measure(step, number=1, repeat=9)
    except RuntimeError as error:
        print(error, *getattr(error, "__notes__", []), flush=True)
    os._exit(0)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]))
