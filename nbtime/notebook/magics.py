"""The two magics and their help."""

import functools
import inspect
import re
from typing import Any

from IPython.core import error as ipython_errors
from IPython.core.magic import (
    Magics,
    line_cell_magic,
    magics_class,
    needs_local_scope,
    no_var_expand,
)

from nbtime.errors import UsageError
from nbtime.notebook import host
from nbtime.options import MAGICS, Magic, with_flag_help
from nbtime.results.base import Result

_Variables = dict[str, Any] | None


@magics_class
class TimingMagics(Magics):
    @no_var_expand
    @needs_local_scope
    @line_cell_magic
    @with_flag_help
    def optime(
        self, line: str, cell: str | None = None, local_ns: _Variables = None
    ) -> Result | None:
        """Time code on the device it uses, and put the notebook back as it was.

        Examples::

            %optime a @ b

            %%optime n=128..4096 heads=[4, 8] -v attention --save attention.pdf
            q = torch.randn(1, heads, n, 64)      # set-up: untimed, once per point
            # optime: naive
            (q @ q.mT / 8).softmax(-1) @ q
            # optime: sdpa
            F.scaled_dot_product_attention(q, q, q)

        Markers, each on a line of its own::

            # optime: NAME   starts a timed variant; the code above the first marker is set-up
            # optime-each    before the variants: runs untimed before every call

        Axes, in the cell form; the first is x::

            n=128..4096      doubles, and ends on 4096
            n=10..50:10      goes in steps of 10
            dtype=[torch.float32, torch.bfloat16]     a list, range, generator or dict

        Coming from %timeit and %time::

            -n -r -q -o -v   work as in %timeit; the first call is extra, and is no sample
            set-up           goes above a line '# optime:', not on the first line
            --once           runs the code a single time and keeps what it assigns, as %time does
        """
        return self._run("optime", line, cell, local_ns)

    @no_var_expand
    @needs_local_scope
    @line_cell_magic
    @with_flag_help
    def modeltree(
        self, line: str, cell: str | None = None, local_ns: _Variables = None
    ) -> Result | None:
        """Show where a model's time goes, module by module, and put the notebook back as it was.

        Examples::

            %modeltree model(x)                  # any statement that calls models
            %modeltree --backward model(x)       # with the backward pass
            %modeltree --samples 50000 model     # what nbtime.decorate(model) has accumulated

            %%modeltree
            loss = model(ids, labels=ids).loss
            loss.backward(); optimizer.step(); optimizer.zero_grad()

        The cell form takes axes, set-up and markers as %%optime does::

            %%modeltree n=32..512
            ids = torch.randint(1000, (1, n))
            # optime:
            model(ids)
        """
        return self._run("modeltree", line, cell, local_ns)

    def _run(
        self, magic: Magic, line: str, cell: str | None, local_ns: _Variables
    ) -> Result | None:
        from nbtime.notebook.command import Command

        command: Command | None
        try:
            command = Command(self.shell, magic, line, cell, local_ns)
            if not command.asks_for_help:
                return command.run()
        except UsageError as error:
            message = " ".join([str(error), *getattr(error, "__notes__", [])])
            raise ipython_errors.UsageError(message) from None
        except (Exception, KeyboardInterrupt) as error:
            host.show_users_frames_only(self.shell, error)
            raise
        finally:
            command = None  # This frame is in an error's traceback, which IPython keeps.
        print((inspect.getdoc(getattr(self, magic)) or "").replace("::\n\n", ":\n"))
        return None


def _help_needs_no_body(lines: list[str]) -> list[str]:
    """Rewrite `%%optime --help` as a line magic, as IPython refuses a cell magic with no body."""
    asks = re.fullmatch(rf"%%({'|'.join(MAGICS)}) +(-h|--help)\s*", "".join(lines))
    return [f"%{asks[1]} --help\n"] if asks else lines


def _not_on_the_first_line(magic: Magic, line: str) -> None:
    raise ipython_errors.UsageError(
        f"%%{magic} must be the first line of its cell, even before comments. To time one line "
        f"within a cell, write %{magic} with one %."
    )


def load(shell: Any) -> None:
    shell.register_magics(TimingMagics)
    for magic in MAGICS:
        # Further down a cell, IPython takes `%%optime` for a line magic named `%optime`.
        refuse = no_var_expand(functools.partial(_not_on_the_first_line, magic))
        shell.magics_manager.magics["line"][f"%{magic}"] = refuse
    if _help_needs_no_body not in shell.input_transformers_cleanup:
        shell.input_transformers_cleanup.append(_help_needs_no_body)
    host.attach(shell)


def unload(shell: Any) -> None:
    from nbtime.notebook import display

    for kind in ("line", "cell"):
        for name in (*MAGICS, *(f"%{magic}" for magic in MAGICS)):
            shell.magics_manager.magics[kind].pop(name, None)
    if _help_needs_no_body in shell.input_transformers_cleanup:
        shell.input_transformers_cleanup.remove(_help_needs_no_body)
    display.close_panels()
    host.detach(shell)
