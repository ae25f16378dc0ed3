"""Runs eager, its peers and lowtide on one model, as `lowtide compare` does."""

from lowtide.analysis.compare import CompareSettings, Method, as_csv, as_json, choose_methods, compare_case
from lowtide.formats.files import write_document, write_text
from stages.cases import case_of, spec_of
from stages.common import RESULTS, model_argument, refusing, require_torch
from stages.schema import settings

_OF_METHODS = {"methods", "budget", "spill", "backend", "dynamic", "activation_memory_budget"}


def chosen_methods() -> list[Method]:
    return choose_methods(**settings().compare.model_dump(include=_OF_METHODS))


def main(model: str) -> None:
    chosen, folder = settings().compare, RESULTS / "compare" / model
    methods, timing = chosen_methods(), CompareSettings(chosen.steps, settings().profile.threads)
    require_torch(f"comparing {model} with its peers", "run this stage elsewhere, or set compare.models=[]")
    comparison = compare_case(spec_of(model), case_of(chosen.mode, chosen.batch_size), methods, timing)
    write_document(folder / "methods.json", "comparison", as_json(comparison))
    write_text(folder / "methods.csv", as_csv(comparison))
    print(comparison)


if __name__ == "__main__":
    with refusing():
        main(model_argument())
