"""The timeline."""

from nbtime.capture.probes.base import Probe


class TimelineProbe(Probe):
    option, field, title = "timeline", "timeline", "The timeline"
