"""Joins the pieces of a path's nodes into one structure, as `capture.builder` joins the nodes into a graph."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from lowtide.capture import dataflow
from lowtide.capture.segment import Segment
from lowtide.capture.trail import BASE, COLUMNS, END, HEADER, MAKE_COUNT, ROLES
from lowtide.capture.undo import KEPT_BYTES
from lowtide.compiled import as_int, kernel, subkernel
from lowtide.core.structure import COMMITS, LARGE_WRITE, NONE, ONCE, ORDERED, Bytes, Indices, Structure, starts_of
from lowtide.planning.quick.pieces import ALIKE, DONATES, SLOTS, Piece
from lowtide.planning.quick.windows import Window

_OPERATORS, _READS, _RESULTS, _OPERANDS, _VALUES, _STORAGES = range(6)


class Stitched(NamedTuple):
    structure: Structure
    kinds: Indices
    positions: Indices
    operand_starts: Indices
    operands: Indices
    sizes_bytes: Bytes
    numbers: Indices
    view_counts: Indices
    """By storage: how many operands are views of it."""


class _Nodes(NamedTuple):
    """By turn. A turn with no piece lets go of one of the first storages."""

    positions: Indices
    words_at: Indices
    first_kinds: Indices
    rooms_bytes: Bytes


def stitch(
    segment: Segment,
    positions: Indices,
    pieces: Sequence[Piece],
    choices: Indices,
    sizes_bytes: Bytes,
    idle_count: int,
    windows: Sequence[Window],
) -> Stitched:
    """`choices` has the place of each node's piece, or `NONE` for a release. `sizes_bytes` is by number.

    The first `idle_count` storages stand for what no node uses, and have no sizes yet. Releases take the last of them
    in turn, and are of the last kind. No value is an output yet. Each window is one node, beyond the last.
    """
    word_starts = starts_of(np.array([len(piece.words) for piece in pieces], np.int32))
    kind_starts = starts_of(np.array([len(piece.operators) for piece in pieces], np.int32))
    rooms_bytes = np.zeros(len(segment.trail.rows) + len(windows), np.int64)
    rooms_bytes[list(segment.rooms)] = list(segment.rooms.values())
    words_at = np.where(choices == NONE, NONE, word_starts[choices]).astype(np.int32)
    nodes = _Nodes(positions, words_at, kind_starts[choices], rooms_bytes[positions])
    room = int(np.append(np.diff(word_starts), 2)[choices].sum()) + idle_count + 1
    columns: list[Any] = list(np.empty((15, room), np.int32))
    columns.insert(9, np.zeros(room, np.bool_))
    columns.insert(14, np.zeros(room, np.int64))
    found = _assembled(columns)
    words, counts = np.concatenate([np.zeros(0, np.int64), *(piece.words for piece in pieces)]), np.zeros(6, np.int64)
    trail, facts = (
        segment.trail.copy() if windows else segment.trail,
        np.append(segment.flow.facts, np.zeros(len(windows), np.int32)),
    )
    for window in windows:
        row = np.zeros(COLUMNS, np.int32)
        row[END], row[MAKE_COUNT] = len(trail.codes) + HEADER + len(window.inputs), len(window.made)
        trail.extend(np.array([0, window.made.start, *window.inputs], np.int32), row)
    _stitch(trail.codes, trail.rows, facts, nodes, words, sizes_bytes, idle_count, found, counts)
    count, reads, results, operands, values, storages = counts.tolist()
    lengths = [count + 1, reads, count + 1, results, count, count, *[values] * 4]
    lengths += count, count, count + 1, operands, *[storages] * 3
    return _assembled([column[:length].copy() for column, length in zip(columns, lengths, strict=True)])


def _assembled(columns: Sequence[Any]) -> Stitched:
    count = len(Structure._fields)
    return Stitched(Structure(*columns[:count]), *columns[count:])


@subkernel
def _new_value(found: Stitched, counts: Bytes, current: Indices, storage: int, source: int, producer: int) -> None:
    graph, value = found.structure, counts[_VALUES]
    graph.storages[value], graph.sources[value], graph.producers[value] = storage, source, producer
    current[storage], counts[_VALUES] = value, value + 1
    if producer != NONE:
        graph.results[counts[_RESULTS]] = value
        counts[_RESULTS] += 1


@subkernel
def _new_storage(found: Stitched, counts: Bytes, current: Indices, size_bytes: int, number: int, producer: int) -> int:
    storage = counts[_STORAGES]
    found.sizes_bytes[storage], found.numbers[storage], found.view_counts[storage] = size_bytes, number, 0
    counts[_STORAGES] += 1
    _new_value(found, counts, current, storage, as_int(NONE), producer)
    return storage


@subkernel
def _close(found: Stitched, counts: Bytes, kind: int, position: int, flags: int) -> None:
    graph, index = found.structure, counts[_OPERATORS]
    found.kinds[index], found.positions[index], graph.flags[index], graph.overwrites[index] = (
        kind,
        position,
        flags,
        NONE,
    )
    graph.read_starts[index + 1], graph.result_starts[index + 1] = counts[_READS], counts[_RESULTS]
    found.operand_starts[index + 1], counts[_OPERATORS] = counts[_OPERANDS], index + 1


@kernel
def _stitch(
    codes: Indices,
    rows: Indices,
    facts: Indices,
    nodes: _Nodes,
    words: Bytes,
    sizes_bytes: Bytes,
    idle_count: int,
    found: Stitched,
    counts: Bytes,
) -> None:
    graph, room, none = found.structure, len(found.numbers), as_int(NONE)
    graph.read_starts[0] = graph.result_starts[0] = found.operand_starts[0] = 0
    by_number, by_slot = np.full(len(sizes_bytes), NONE, np.int32), np.empty(room, np.int32)
    current, is_held = np.empty(room, np.int32), np.zeros(room, np.bool_)
    read_by, read_at, last_readers = np.full(room, NONE, np.int32), np.empty(room, np.int32), np.empty(room, np.int32)
    donors, released = np.full((room, 2), NONE, np.int32), idle_count
    for _ in range(idle_count):
        _new_storage(found, counts, current, as_int(0), none, none)
    for at in nodes.words_at:
        released -= at == NONE
    for turn in range(len(nodes.positions)):
        position, at = as_int(nodes.positions[turn]), nodes.words_at[turn]
        if at == NONE:
            graph.reads[counts[_READS]], released = released, released + 1
            counts[_READS] += 1
            _close(found, counts, as_int(nodes.first_kinds[turn]), position, as_int(ONCE | ORDERED))
            continue
        start, stop = rows[position - 1, END] + HEADER, rows[position, END]
        given, own, added_at = stop - start, stop - start + rows[position, MAKE_COUNT], at + 2
        operator_count, at = words[at], at + 2 + words[at + 1]
        for part in range(operator_count):
            index, flags, first_read, first_operand = counts[_OPERATORS], words[at], counts[_READS], at + 2
            at += 1
            for is_operand in (True, False):
                for word in words[at + 1 : at + 1 + words[at]]:
                    slot = word // SLOTS if is_operand else word
                    if slot < given:
                        number = as_int(codes[start + slot] // ROLES)
                        if by_number[number] == NONE:
                            by_number[number] = _new_storage(found, counts, current, sizes_bytes[number], number, none)
                            is_held[by_number[number]] = True
                        by_slot[slot] = by_number[number]
                        found.view_counts[by_slot[slot]] += not codes[start + slot] & BASE
                    storage = by_slot[slot]
                    if read_by[storage] != index:
                        read_by[storage], read_at[storage] = index, counts[_READS] - first_read
                        graph.reads[counts[_READS]], last_readers[current[storage]] = current[storage], index
                        counts[_READS] += 1
                    if is_operand:
                        found.operands[counts[_OPERANDS]] = read_at[storage]
                        counts[_OPERANDS] += 1
                at += 1 + words[at]
            operands = words[first_operand : first_operand + words[first_operand - 1]]
            writes = words[at + 1 : at + 1 + words[at]]
            at += 1 + words[at]
            for slot in words[at + 1 : at + 1 + words[at]]:
                number = as_int(codes[start - 1] + slot - given if slot < own else NONE)
                size_bytes = words[added_at + slot - own] if number == NONE else sizes_bytes[number]
                by_slot[slot] = _new_storage(found, counts, current, size_bytes, number, index)
                if number != NONE:
                    by_number[number] = by_slot[slot]
            at += 1 + words[at]
            if nodes.rooms_bytes[turn]:
                _new_storage(found, counts, current, nodes.rooms_bytes[turn], none, index)
            flags |= COMMITS * (facts[position] & dataflow.COMMITS != 0)
            for slot in writes:
                storage = as_int(by_slot[slot])
                if graph.producers[current[storage]] != index:  # two operands may share a storage
                    _new_value(found, counts, current, storage, as_int(current[storage]), index)
                if is_held[storage]:
                    flags |= ONCE | LARGE_WRITE * (not flags & COMMITS and found.sizes_bytes[storage] > KEPT_BYTES)
            offered = 0
            for word in operands:
                storage = by_slot[word // SLOTS]
                if word & DONATES and offered < 2 and not is_held[storage]:
                    suits = found.sizes_bytes[storage] == found.sizes_bytes[counts[_STORAGES] - 1]
                    for other in operands:
                        suits = suits and (other & ALIKE != 0 or by_slot[other // SLOTS] != storage)
                    if suits:
                        donors[index, offered], offered = current[storage], offered + 1
            _close(found, counts, nodes.first_kinds[turn] + part, position, flags)
    for index in range(counts[_OPERATORS]):
        first, second = donors[index, 0], donors[index, 1]
        prefers_second = second != NONE and last_readers[first] != index and last_readers[second] == index
        graph.overwrites[index] = second if prefers_second else first
