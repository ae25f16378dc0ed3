"""Builds a model, its inputs and its step. Weights are random."""

import importlib
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from lowtide import private
from lowtide.capture import trees
from lowtide.core.errors import InputError, LowtideError, unknown
from lowtide.core.extras import require
from lowtide.device.find import require_device
from lowtide.zoo import huggingface
from lowtide.zoo.adapters import add_adapters
from lowtide.zoo.shards import shard
from lowtide.zoo.spec import OPTIMIZERS, Case, ModelSpec
from lowtide.zoo.weightless import Made, on_meta, without_data


@dataclass(frozen=True)
class Workload:
    step: Callable[..., Any]
    state: tuple[nn.Module | torch.optim.Optimizer, ...]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    clips: bool = False


@contextmanager
def blaming(doing: str) -> Iterator[None]:
    """A model's own code may raise anything. It becomes one message."""
    try:
        yield
    except (LowtideError, MemoryError, torch.OutOfMemoryError):
        raise
    except SystemExit as error:
        raise InputError(
            f"cannot {doing}: its code exits with {error.code!r}. Put a script's own work, such as parsing arguments, "
            'under `if __name__ == "__main__":`'
        ) from error
    except Exception as error:
        cause = " ".join(str(error).split())[:400]
        raise InputError(f"cannot {doing}: {type(error).__name__}: {cause}") from error


def build(spec: ModelSpec, case: Case, weights: bool = True) -> Workload:
    """Without `weights` no tensor has data: the step can be captured, and takes no memory."""
    # Autograd cannot differentiate CUDA tensors without a GPU. Capture then assumes a GPU's kernels instead.
    device = require_device(case.device if weights or torch.cuda.is_available() else "cpu").place
    dtype = getattr(torch, case.dtype)
    make = partial(_make, spec, case, dtype)
    with blaming(f"build {spec.name}"):
        model, inputs = make() if weights else on_meta(make)
    model.train(case.mode == "train")
    if case.shard:
        if weights:
            raise InputError(f"the step is for one of {case.ranks} ranks, and cannot run alone")
        shard(model, case.ranks)
    inputs = trees.mapped(
        inputs, lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor, torch.Tensor
    )
    if weights:
        model.to(device)
        inputs = trees.mapped(inputs, lambda tensor: tensor.to(device), torch.Tensor)
    else:
        inputs = without_data(model, inputs, device)
    args, kwargs = ((), inputs) if isinstance(inputs, dict) else (tuple(inputs), {})
    autocast = {"dtype": getattr(torch, case.autocast or "bfloat16"), "enabled": case.autocast is not None}

    def infer(*args: Any, **kwargs: Any) -> Any:
        if spec.transformers:
            kwargs.pop("labels", None)
        with torch.no_grad(), torch.autocast(device.type, **autocast):
            return _predictions(model(*args, **kwargs))

    if case.mode == "eval":
        return Workload(infer, (model,), args, kwargs)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise InputError(f"{spec.name} has no parameter to train; choose the mode eval")
    kind, options = OPTIMIZERS[case.optimizer]
    optimizer = getattr(torch.optim, kind)([p for p in model.parameters() if p.requires_grad], **options)

    def train(*args: Any, **kwargs: Any) -> torch.Tensor:
        with torch.autocast(device.type, **autocast):
            loss = _loss(model(*args, **kwargs))
        loss.backward()
        if case.clip:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return Workload(train, (model, optimizer), args, kwargs, case.clip)


def _predictions(output: Any) -> list[torch.Tensor]:
    """A Hugging Face model's first output; for any other model every head, auxiliary ones included."""
    output = output[0] if hasattr(output, "to_tuple") else output
    return [leaf for leaf in private.tree_leaves(output) if torch.is_tensor(leaf) and leaf.is_floating_point()]


def _loss(output: Any) -> torch.Tensor:
    """The model's own loss; or cross entropy over each head's second dimension, or its mean if that has one class."""
    own = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    if own is not None:
        return own.mean() if own.dim() else own
    if not (heads := _predictions(output)):
        raise InputError("the model returns no floating-point tensor to train on; return its logits or its loss")
    losses = [
        functional.cross_entropy(head, head.new_zeros((len(head), *head.shape[2:]), dtype=torch.long))
        if head.dim() > 1 and head.shape[1] > 1
        else head.mean()
        for head in heads
    ]
    return sum(losses[1:], losses[0])


def _make(spec: ModelSpec, case: Case, dtype: torch.dtype) -> Made:
    batch_size, seq_len = spec.batch_size(case), case.seq_len or spec.seq_len
    for name in spec.missing:
        require(name)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        if spec.transformers:
            base, named = huggingface.make(spec, batch_size, seq_len, dtype)
            return add_adapters(base, case.lora) if case.lora else base, named
        if case.lora:
            raise InputError(f"--lora is for Hugging Face models, and {spec.name} is not one")
        model, inputs = (_torchvision(spec), None) if spec.torchvision else _factory(spec, batch_size, seq_len)
        if inputs is None:
            inputs = tuple(torch.randn(shape) for shape in spec.shapes(batch_size, seq_len))
    return model.to(dtype), inputs


def _torchvision(spec: ModelSpec) -> nn.Module:
    models = require("torchvision").models
    if spec.torchvision not in models.list_models():
        raise unknown("torchvision model", spec.torchvision, models.list_models())
    builder = models.get_model_builder(spec.torchvision)
    random = {"weights_backbone": None} if "weights_backbone" in inspect.signature(builder).parameters else {}
    return builder(**random | dict(spec.options))


def _factory(spec: ModelSpec, batch_size: int, seq_len: int | None) -> Made:
    module, _, name = str(spec.factory).partition(":")
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    with blaming(f"load the factory {spec.factory!r}"), torch.device("cpu"):  # its module's own tensors are real
        factory = getattr(importlib.import_module(module), name)
    offered = {"batch_size": batch_size, "seq_len": seq_len}
    accepted = inspect.signature(factory).parameters
    made = factory(**{key: value for key, value in offered.items() if key in accepted and value}, **spec.options)
    model, inputs = made if isinstance(made, tuple) and len(made) == 2 else (made, None)
    if not isinstance(model, nn.Module) or not isinstance(inputs, torch.Tensor | tuple | list | Mapping | None):
        raise InputError(f"the factory {spec.factory!r} must return a module, or a module and its inputs")
    sizes = {size for leaf in private.tree_leaves(inputs) if torch.is_tensor(leaf) for size in leaf.shape}
    if inputs is not None and "batch_size" not in accepted and batch_size not in (1, *sizes):
        raise InputError(
            f"the inputs of {spec.factory!r} are not a batch of {batch_size}. "
            "Give the factory a `batch_size` parameter, and size its inputs by it"
        )
    return model, (inputs,) if torch.is_tensor(inputs) else dict(inputs) if isinstance(inputs, Mapping) else inputs
