import torch

from lowtide.device.arena import Script, arena

MIB = 2**20


def allocate(requests, *sizes):
    script = Script(requests)
    arena().arm(script.address)
    try:
        return [torch.empty(size, dtype=torch.uint8) for size in sizes]
    finally:
        arena().arm(None)


def test_only_expected_requests_get_their_offsets():
    start = arena().reserve(4 * MIB)
    second, stranger, first, extra = allocate([(100, 0), (200, 128)], 200, 300, 100, 100)
    assert (first.data_ptr(), second.data_ptr()) == (start, start + 128)
    assert not any(start <= tensor.data_ptr() < start + 4 * MIB for tensor in (stranger, extra))


def test_held_bytes_are_never_handed_out_released_or_unmapped():
    start = arena().reserve(4 * MIB)
    (held,) = allocate([(MIB, 0)], MIB)
    held.fill_(7)
    (rival,) = allocate([(MIB, MIB - 64)], MIB)
    assert rival.data_ptr() != start + MIB - 64
    arena().release()
    assert arena().reserve(8 * 2**30) != start
    assert bool((held == 7).all())


def test_released_pages_come_back_empty():
    arena().reserve(4 * MIB)
    allocate([(MIB, 0)], MIB)[0].fill_(7)
    assert bool((allocate([(MIB, 0)], MIB)[0] == 7).all())
    arena().release()
    assert not allocate([(MIB, 0)], MIB)[0].any()
