"""Builds a model, its inputs and its step. Weights are random, and nothing is downloaded."""

import importlib
import inspect
import sys
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from lowtide.capture import private, trees
from lowtide.core.errors import InputError, unknown
from lowtide.zoo.spec import OPTIMIZERS, Case, ModelSpec

_AUTO_CLASSES = {
    "none": "AutoModel",
    "causal_lm": "AutoModelForCausalLM",
    "masked_lm": "AutoModelForMaskedLM",
    "seq2seq_lm": "AutoModelForSeq2SeqLM",
}


@dataclass(frozen=True)
class Workload:
    step: Callable[..., Any]
    state: tuple[nn.Module | torch.optim.Optimizer, ...]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def build(spec: ModelSpec, case: Case, weights: bool = True) -> Workload:
    """Without `weights` every tensor is fake: the step can be captured, and takes no memory."""
    batch_size = max(case.batch_size, spec.min_train_batch if case.mode == "train" else 1)
    sizes = {"batch": batch_size, "seq": case.seq_len or spec.seq_len}
    make = _torchvision if spec.torchvision else _transformers if spec.transformers else _factory
    with torch.random.fork_rng(devices=[]), nullcontext() if weights else torch.device("meta"):
        torch.manual_seed(0)
        model, inputs = make(spec, sizes)
        if inputs is None:
            inputs = tuple(torch.randn([sizes.get(size, size) for size in shape]) for shape in spec.inputs)  # type: ignore
    dtype = getattr(torch, case.dtype)
    model.to(dtype).train(case.mode == "train")
    inputs = trees.mapped(
        inputs, lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor, torch.Tensor
    )
    if not weights:
        inputs = _make_fake(model, inputs, torch.device(case.device))
    args, kwargs = ((), inputs) if isinstance(inputs, dict) else (tuple(inputs), {})
    autocast = {"dtype": getattr(torch, case.autocast or "bfloat16"), "enabled": case.autocast is not None}

    def infer(*args: Any, **kwargs: Any) -> Any:
        kwargs.pop("labels", None)
        with torch.no_grad(), torch.autocast(case.device, **autocast):
            return _predictions(model(*args, **kwargs))

    if case.mode == "eval":
        return Workload(infer, (model,), args, kwargs)
    kind, options = OPTIMIZERS[case.optimizer]
    optimizer = getattr(torch.optim, kind)(model.parameters(), **options)

    def train(*args: Any, **kwargs: Any) -> torch.Tensor:
        with torch.autocast(case.device, **autocast):
            loss = _loss(model(*args, **kwargs))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return Workload(train, (model, optimizer), args, kwargs)


def _predictions(output: Any) -> list[torch.Tensor]:
    """A Hugging Face model's first output; for any other model every head, auxiliary ones included."""
    output = output[0] if hasattr(output, "to_tuple") else output
    return [leaf for leaf in private.tree_leaves(output) if torch.is_tensor(leaf) and leaf.is_floating_point()]


def _loss(output: Any) -> torch.Tensor:
    """The model's own loss, or else cross entropy over each head's second dimension, against class zero."""
    if getattr(output, "loss", None) is not None:
        return output.loss
    losses = [
        functional.cross_entropy(head, head.new_zeros((len(head), *head.shape[2:]), dtype=torch.long))
        if head.dim() > 1
        else head.mean()
        for head in _predictions(output)
    ]
    return sum(losses[1:], losses[0])


def _library(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise InputError(f'this model needs {name}. In a clone of lowtide, run: pip install ".[models]"') from None


def _torchvision(spec: ModelSpec, _: dict[str, Any]) -> tuple[nn.Module, None]:
    models = _library("torchvision").models
    if spec.torchvision not in models.list_models():
        raise unknown("torchvision model", spec.torchvision, models.list_models())
    return models.get_model(spec.torchvision, **spec.options), None


def _transformers(spec: ModelSpec, sizes: dict[str, Any]) -> tuple[nn.Module, dict[str, torch.Tensor]]:
    library = _library("transformers")
    if spec.transformers not in library.CONFIG_MAPPING:
        raise unknown("transformers architecture", spec.transformers, library.CONFIG_MAPPING.keys())
    config = library.AutoConfig.for_model(spec.transformers, **{"use_cache": False, **spec.options})
    if sizes["seq"] > (longest := getattr(config, "max_position_embeddings", None) or sizes["seq"]):
        raise InputError(f"{spec.name} has {longest} positions, too few for a sequence length of {sizes['seq']}")
    model = getattr(library, _AUTO_CLASSES[spec.head]).from_config(config)
    if spec.head == "causal_lm":
        model.loss_type = "ForCausalLM"  # the default, which the library warns about when it has to assume it
    tokens = torch.randint(config.vocab_size, (sizes["batch"], sizes["seq"]))
    names = ["input_ids"] + ["labels"] * (spec.head != "none") + ["decoder_input_ids"] * config.is_encoder_decoder
    return model, dict.fromkeys(names, tokens)


def _factory(spec: ModelSpec, sizes: dict[str, Any]) -> tuple[nn.Module, Any]:
    module, _, name = str(spec.factory).partition(":")
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        factory = getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"cannot load the factory {spec.factory!r}: {error}") from None
    offered = {"batch_size": sizes["batch"], "seq_len": sizes["seq"]}
    accepted = inspect.signature(factory).parameters
    made = factory(**{key: value for key, value in offered.items() if key in accepted and value}, **spec.options)
    model, inputs = made if isinstance(made, tuple) and len(made) == 2 else (made, None)
    if not isinstance(model, nn.Module):
        raise InputError(f"the factory {spec.factory!r} must return a module, or a module and its inputs")
    return model, (inputs,) if torch.is_tensor(inputs) else inputs


def _make_fake(model: nn.Module, inputs: Any, device: torch.device) -> Any:
    """Swap each meta tensor for a fake one on the device. Tied weights stay tied."""
    mode = private.FakeTensorMode()
    fakes: dict[torch.Tensor, torch.Tensor] = {}

    def fake(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.is_meta and tensor not in fakes:
            made = private.FakeTensor(mode, tensor.detach(), device)
            fakes[tensor] = nn.Parameter(made, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else made
        return fakes.get(tensor, tensor)

    for module in model.modules():
        own = [*module.named_parameters(recurse=False, remove_duplicate=False), *module.named_buffers(recurse=False)]
        for name, tensor in own + [pair for pair in vars(module).items() if torch.is_tensor(pair[1])]:
            setattr(module, name, fake(tensor))
    return trees.mapped(inputs, fake, torch.Tensor)
