"""MODeL's published savings. They are shown beside our results, and used for nothing else."""

from typing import Any

from lowtide.report.table import Row

_SAVINGS = {
    "alexnet": {1: 0.188, 32: 0.150},
    "mnasnet": {1: 0.022, 32: 0.006},
    "resnet18": {1: 0.298, 32: 0.018},
    "resnet3d": {1: 0.360, 32: 0.086},
    "vgg11": {1: 0.104, 32: 0.047},
    "vit": {1: 0.286, 32: 0.004},
    "mobilenet": {1: 0.267, 32: 0.306},
    "bert": {1: 0.335, 32: 0.343},
    "transformer": {1: 0.36, 32: 0.057},
    "xlmr": {1: 0.154, 32: 0.154},
}
"""The share of the training peak saved by reordering, by batch size: Figure 8 of Steiner et al. (ICML 2023), ±0.005."""
_AT_LEAST = {("transformer", 1)}
_ALIASES = {"resnet": "resnet18", "vgg": "vgg11"}
_TEXT = "MODeL's text models were fed a two-word sentence at the time"
_DOUBTS = {"mobilenet": "MODeL's MobileNet figure exceeds its own total saving"} | dict.fromkeys(
    ("bert", "xlmr"), _TEXT
)
_SETTINGS = {"optimizer": "sgd", "dtype": "float32", "autocast": None, "clip": False, "ranks": 1, "options": None}
"""MODeL's. A row that lacks one of these columns was made with the default, which is the same."""


def published(row: Row) -> dict[str, Any] | None:
    """MODeL's saving for this case, and any doubt about it; None unless it ran the model with these settings."""
    model = _ALIASES.get(row["model"]) or str(row["model"])
    saving = _SAVINGS.get(model, {}).get(row["batch_size"])
    changed = any((row.get(name) or usual) != usual for name, usual in _SETTINGS.items())
    if saving is None or row["mode"] != "train" or changed or (row.get("seq_len") and _DOUBTS.get(model) == _TEXT):
        return None
    return {"saving": saving, "at_least": (model, row["batch_size"]) in _AT_LEAST, "doubt": _DOUBTS.get(model)}
