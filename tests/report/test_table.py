import csv
import io

from lowtide.report.case import CaseResult, Verification
from lowtide.report.table import allocator_cells, columns, failure, plots, results_csv, row, summary
from tests.report.cases import chain_case

SAVINGS = [0.1, 1]
FAILED = CaseResult('odd, "name"', "eval", 32, {"load": "no such model"})


def read(text):
    return list(csv.DictReader(io.StringIO(text)))


def test_cells_have_models_names_and_units():
    (found,) = read(results_csv([row(chain_case())], SAVINGS))
    # Four weights; the input, four activations and the loss's gradient.
    assert float(found["node_ordering.peak_mem_usage"]) * 2**30 == 4 * 256 + 6 * 1024
    assert float(found["rematerialization.savings_0.1.fragmentation"]) == 1 - 6000 / 6400
    assert (found["rematerialization.savings_1.0.reached"], found["rematerialization.savings_1.0.gap"]) == (
        "0.3",
        "0.25",
    )
    assert (found["spilling.savings_0.1.overhead"], found["node_ordering.verification"]) == ("", "SUCCESS")
    assert found["basis"] == "simulated from estimated costs"


def test_a_failed_case_has_the_same_columns_and_its_cause():
    good, bad = read(results_csv([row(chain_case()), row(FAILED)], SAVINGS))
    assert list(read(results_csv([row(FAILED)], SAVINGS))[0]) == list(good)
    assert (bad["model"], bad["load_model.error"], good["operators"]) == (FAILED.model, "no such model", "16")


def test_a_plan_that_was_not_run_is_no_failure_and_one_that_differs_is():
    skipped = row(chain_case(runs={"order": Verification("not run", "too large")}))
    assert (skipped["node_ordering.verification"], failure(skipped)) == (None, None)
    assert "other bits" in failure(row(chain_case(runs={"remat-0.1": Verification("FAIL", "other bits")})))


def test_the_summary_leaves_a_missed_target_out_of_its_mean():
    found = summary([row(chain_case()), row(FAILED)], SAVINGS)
    assert (found["cases"], found["failed"], found["verified"]) == (2, 1, 1)
    assert found["remat"] == {"mean_deepest_saving": 0.3, "saving_10": {"cases": 1, "overhead": 0.2}}


def test_plots_show_the_saving_that_was_reached():
    points = read(plots([row(chain_case())], SAVINGS)["remat"])
    assert [(point["saving"], point["overhead"]) for point in points] == [("0.125", "0.2"), ("0.3", "0.9")]
    assert read(plots([row(chain_case())], SAVINGS)["remat_median"]) == [
        {"saving": "0.1", "overhead": "0.2", "cases": "1"}
    ]


def test_the_allocators_figures_fill_models_cuda_columns():
    figures = {"peak_reserved_bytes": 2**32, "allocated_at_peak_bytes": 3 * 2**30, "fragmentation": 0.25}
    figures |= {"allocation_count": 1000, "allocation_s": 2e-6}
    cells = allocator_cells({"eager": figures, "order": figures})
    assert (cells["profile.peak_mem_usage"], cells["profile.allocated_mem_at_peak"]) == (4, 3)
    assert (cells["profile.alloc_runtime"], cells["profile.alloc_count"]) == (0.002, 1000)
    assert (cells["node_ordering.profile"], cells["node_ordering.profile.peak_reserved_bytes"]) == ("SUCCESS", 2**32)
    assert set(cells) <= set(columns([], []))
    assert allocator_cells({"eager": figures})["node_ordering.profile"] == "FAIL"
    assert allocator_cells({}) == {}
