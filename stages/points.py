"""Reads back the points of a case's sweeps."""

from lowtide.core.records import from_json
from lowtide.report.case import Tradeoff
from stages.common import Record, reading


def tradeoffs_of(record: Record) -> tuple[Tradeoff, ...]:
    with reading():
        found = record.as_left_by("remat_spill").found or []
        return from_json(tuple[Tradeoff, ...], found, f"the sweep of {record.label}")
