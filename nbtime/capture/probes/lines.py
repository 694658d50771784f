"""The line table."""

from nbtime.capture.probes.base import Probe


class LineProbe(Probe):
    option, field, title = "lines", "lines", "The line table"
