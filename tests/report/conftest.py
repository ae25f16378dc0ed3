from dataclasses import replace

import pytest

from lowtide.report.case import CaseResult
from tests.report.browser import browser, show  # noqa: F401 (fixtures)
from tests.report.cases import chain_case, page_of, swept_case, with_points


@pytest.fixture(scope="module")
def case():
    return chain_case()


@pytest.fixture(scope="module")
def swept():
    return swept_case()


@pytest.fixture(scope="module")
def suite(swept):
    """Recomputing saves 30%, 40% and 60% of eager's peak in training, for 10%, 3% and 30% more time."""

    def saving(model, mode, batch_size, saved, overhead):
        plan = swept.drawn["remat-0.5"]
        size_bytes = round(plan.eager_peak_bytes * (1 - saved))
        plan = replace(plan, arena_peak_bytes=size_bytes, time_s=plan.eager_time_s * (1 + overhead))
        case = with_points(swept, {("remat", 0.1): swept.drawn["remat-0.1"], ("remat", 0.5): plan})
        return replace(case, model=model, mode=mode, batch_size=batch_size)

    return page_of(
        saving("vit", "train", 1, 0.3, 0.1),
        saving("bert", "train", 32, 0.6, 0.3),
        saving("gpt2", "train", 32, 0.4, 0.03),
        saving("vgg11", "eval", 32, 0.0, 0.0),
        CaseResult("lost", "eval", 1, {"load": "no such model"}),
    )
