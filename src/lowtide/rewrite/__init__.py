"""Passes from a graph to a graph that computes the same bits and leaves a plan more freedom."""

from collections.abc import Collection

from lowtide.core.graph import Graph
from lowtide.rewrite.convolutions import split_convolution_backward
from lowtide.rewrite.dropout import narrow_masks
from lowtide.rewrite.factories import drop_templates
from lowtide.rewrite.gathers import keep_pace
from lowtide.rewrite.lists import split_lists
from lowtide.rewrite.overwrites import allow_overwrites
from lowtide.rewrite.reads import order_reads
from lowtide.rewrite.sums import separate_sums


def rewrite(graph: Graph, commits: Collection[str] = (), reluctant: Collection[str] = ()) -> Graph:
    """`commits` names the operators that must wait until the step's Python has ended, and `reluctant` those that
    had better."""
    graph = keep_pace(order_reads(drop_templates(graph), commits, reluctant))
    graph = narrow_masks(split_convolution_backward(separate_sums(graph)))
    return allow_overwrites(split_lists(graph, commits, reluctant))


def rewrite_kernels(graph: Graph) -> Graph:
    """Only the passes that look at one kernel at a time."""
    return narrow_masks(split_convolution_backward(drop_templates(graph)))
