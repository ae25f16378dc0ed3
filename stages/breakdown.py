"""Writes the tables of `lowtide profile` from the stored graphs and profiles, in a folder for each mode."""

from lowtide.analysis.profile.tables import Filter, make_tables, write_tables
from stages.common import RESULTS, read_records, refusing
from stages.schema import settings


def main() -> None:
    records = [record for model in settings().models for record in read_records("profile", model)]
    chosen = Filter.of(**settings().breakdown.model_dump())
    for mode in settings().modes:
        profiled = (record for record in records if record.mode == mode and not record.failed_in)
        cases = ((record.label, graph := record.graph(), record.costs(graph)) for record in profiled)
        write_tables(RESULTS / "profile" / mode, make_tables(cases, chosen))
    print(f"See {RESULTS}/profile/")


if __name__ == "__main__":
    with refusing():
        main()
