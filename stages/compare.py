"""Runs eager, its peers and lowtide on one model, as `lowtide compare` does. A failure is kept, like a case's."""

from lowtide.analysis.compare import CompareSettings, Method, as_csv, as_json, choose_methods, compare_case
from lowtide.core.errors import InputError
from lowtide.formats.files import write_document, write_text
from stages.cases import case_of, spec_of
from stages.common import RESULTS, missing_for_running, model_argument, refusing
from stages.schema import settings

_OF_METHODS = {"methods", "budget", "spill", "backend", "dynamic", "activation_memory_budget"}


def chosen_methods() -> list[Method]:
    return choose_methods(**settings().compare.model_dump(include=_OF_METHODS))


def main(model: str) -> None:
    chosen, folder = settings().compare, RESULTS / "compare" / model
    methods, timing = chosen_methods(), CompareSettings(chosen.steps, settings().profile.threads)
    try:
        if missing := missing_for_running():
            raise InputError(missing)
        comparison = compare_case(spec_of(model), case_of(chosen.mode, chosen.batch_size), methods, timing)
    except InputError as error:
        write_document(folder / "methods.json", "comparison", {"model": model, "error": str(error)})
        print(f"compare {model}: not run: {error}")
        return
    write_document(folder / "methods.json", "comparison", as_json(comparison))
    write_text(folder / "methods.csv", as_csv(comparison))
    print(comparison)


if __name__ == "__main__":
    with refusing():
        main(model_argument())
