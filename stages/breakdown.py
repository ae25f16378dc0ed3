"""Writes the tables of `lowtide profile` from the stored graphs and profiles, in a folder for each mode."""

from lowtide.analysis.profile.tables import Filter, make_tables, write_tables
from stages.common import RESULTS, params, read_records, refusing


def main() -> None:
    records = [record for model in params()["models"] for record in read_records("profile", model)]
    chosen = Filter.of(**params()["breakdown"])
    for mode in params()["modes"]:
        profiled = (record for record in records if record.mode == mode and not record.failed_in)
        cases = ((record.label, graph := record.graph(), record.costs(graph)) for record in profiled)
        write_tables(RESULTS / "profile" / mode, make_tables(cases, chosen))
    print(f"See {RESULTS}/profile/")


if __name__ == "__main__":
    with refusing():
        main()
