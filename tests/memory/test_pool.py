import pytest
from hypothesis import given
from hypothesis import strategies as st

from tailbite.errors import CapacityError, InputError
from tailbite.memory.pool import PagePool


@given(st.lists(st.tuples(st.sampled_from(["take", "share", "release", "grow"]), st.integers(0, 5)), max_size=40))
def test_a_page_is_free_exactly_when_nobody_holds_it(steps):
    pool, held = PagePool(6, 16), []
    for action, count in steps:
        if action == "take" and count <= pool.free:
            pages = pool.take(count)
            assert len(set(pages) - set(held)) == count
            held += pages
        elif action == "share":
            pool.share(held[:count])
            held += held[:count]
        elif action == "release":
            pool.release(held[:count])
            del held[:count]
        elif action == "grow":
            pool.grow(len(pool) + count)
        assert pool.free == len(pool) - len(set(held))
        assert [pool.owners(page) for page in range(len(pool))] == [held.count(page) for page in range(len(pool))]


def test_a_refused_call_changes_nothing():
    pool = PagePool(3, 16)
    pages = pool.take(2)
    with pytest.raises(CapacityError, match="holds 48 tokens"):
        pool.take(2)
    with pytest.raises(InputError, match="released more often"):
        pool.release([*pages, pages[1]])
    with pytest.raises(InputError, match="not in use"):
        pool.share([*pages, 2])
    assert [pool.owners(page) for page in range(3)] == [1, 1, 0]
