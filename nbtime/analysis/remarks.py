"""Boiling the notes of a sweep's many points down to a few."""

from nbtime.results.remarks import Remarks as Remarks
