import pytest
from hypothesis import given
from hypothesis import strategies as st

from trtpool import arena as arenas
from trtpool import linux
from trtpool.arena import SMALLEST_SEGMENT, USUAL_SEGMENT, Arena
from trtpool.errors import OverloadedError
from trtpool.tensors import ALIGNMENT

SIZES = (
    st.integers(0, 200)
    | st.integers(0, 2 * SMALLEST_SEGMENT)
    | st.sampled_from([SMALLEST_SEGMENT, USUAL_SEGMENT + 1, 2 * USUAL_SEGMENT])
)
STEPS = st.tuples(st.sampled_from(["allocate", "allocate", "free", "trim"]), SIZES)


def make_arena():
    """And the sizes of the segments that it shares."""
    shared = {}
    return Arena(7, lambda number, file: shared.update({number: linux.sealed_size(file)}), shared.pop), shared


@given(st.lists(STEPS, min_size=10, max_size=60))
def test_blocks_never_overlap_and_all_memory_comes_back(steps):
    (arena, shared), live = make_arena(), {}
    for mark, (step, size) in enumerate(steps):
        if step == "allocate":
            number, start, nbytes = block = arena.allocate(size)
            assert (nbytes, len(arena.view(block)), start % ALIGNMENT) == (size, size, 0)
            assert block not in live
            assert all(n != number or s + b <= start or start + size <= s for n, s, b in live)
            live[block] = bytes([mark]) * min(size, 1)
            arena.view(block)[-1:] = live[block]
        elif step == "free" and live:
            block = list(live)[size % len(live)]
            assert arena.view(block)[-1:] == live.pop(block)
            arena.free(block)
        else:
            arena.trim(0)
            assert set(shared) == {number for number, _, _ in live}
        assert all(start + nbytes <= shared[number] for number, start, nbytes in live)
    for block in live:
        arena.free(block)
    arena.trim(0)
    assert not shared


def test_ever_larger_jobs_leave_no_trail_of_segments():
    arena, shared = make_arena()
    for size in range(1 << 20, 300 << 20, 1 << 20):
        arena.free(arena.allocate(size))
        assert sum(shared.values()) <= size + 4 * USUAL_SEGMENT


def test_the_number_of_segments_is_limited(monkeypatch):
    monkeypatch.setattr(arenas, "MAX_SEGMENTS", 2)
    arena, _ = make_arena()
    first, _ = arena.allocate(USUAL_SEGMENT), arena.allocate(USUAL_SEGMENT)
    with pytest.raises(OverloadedError, match="release some buffers"):
        arena.allocate(1)
    arena.free(first)
    assert arena.allocate(1)[:2] == first[:2]
