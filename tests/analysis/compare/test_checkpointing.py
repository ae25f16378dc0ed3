import copy

import pytest
import torch
import torchvision
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from lowtide.analysis.compare.checkpointing import checkpoint_blocks, update_in_backward


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("resnet18", {"BasicBlock": 8}),
        ("mobilenet_v2", {"InvertedResidual": 17, "Conv2dNormActivation": 2}),
        ("densenet121", {"_DenseLayer": 6 + 12 + 24 + 16, "_Transition": 3}),
        ("vit_b_16", {"EncoderBlock": 12}),
        ("vgg11", {"a run of layers": 2 + 1}),
    ],
)
def test_the_blocks_are_those_of_the_architecture(name, expected):
    with torch.device("meta"):
        assert checkpoint_blocks(torchvision.models.get_model(name)) == expected


@pytest.mark.parametrize("layers", [1, 3])
def test_a_stack_is_opened_for_its_layers(layers):
    found = checkpoint_blocks(nn.Transformer(4, 2, layers, layers, 4, batch_first=True))
    assert found == {"TransformerEncoderLayer": layers, "TransformerDecoderLayer": layers}


class Residual(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, hidden):
        return hidden + self.inner(hidden)


def network(tree):
    if isinstance(tree, list):
        return nn.Sequential(*map(network, tree))
    if isinstance(tree, tuple):
        return Residual(nn.Sequential(nn.Linear(3, 3), network(tree[0])))
    return nn.Sequential(nn.Linear(3, 3), nn.ReLU(inplace=True)) if tree == "unit" else tree()


LAYERS = st.sampled_from([lambda: nn.Linear(3, 3), nn.GELU, nn.Dropout, "unit"])
TREES = st.recursive(LAYERS, lambda tree: st.lists(tree, min_size=1, max_size=6) | st.tuples(tree), max_leaves=12)


@settings(max_examples=30)
@given(TREES)
def test_any_network_trains_to_eagers_bits(tree):
    eager = nn.Sequential(nn.Linear(3, 3), network(tree))
    peer = copy.deepcopy(eager)
    checkpoint_blocks(peer)
    for model in (eager, peer):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.5, weight_decay=0.25)
        if model is peer:
            update_in_backward(optimizer)
        torch.manual_seed(0)
        for _ in range(2):
            model(torch.randn(2, 3)).mean().backward()
            assert all((parameter.grad is None) == (model is peer) for parameter in model.parameters())
            optimizer.step()
            optimizer.zero_grad()
    assert all(map(torch.equal, eager.parameters(), peer.parameters()))


def test_a_flat_chain_keeps_only_its_segments_inputs_and_its_last_segment():
    model = nn.Sequential(*(layer for _ in range(9) for layer in (nn.Linear(3, 3), nn.ReLU(inplace=True))))
    checkpoint_blocks(model)
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda tensor: tensor):
        model(torch.randn(5, 3)).sum().backward()
    assert len({tensor.data_ptr() for tensor in kept if tensor.shape == (5, 3)}) == 3 + 3
