"""The flags by which streams follow each other."""

import pytest

from mpicache._device import HOST, flags


def test_a_counter_that_has_yet_to_be_set_is_not_given_out_again():
    page = flags.Flags()
    pending, latest = page.take(), {}
    for _ in range(10_000):
        index, value = divmod(ticket := page.take(), 1 << 32)
        assert index != pending >> 32 and value == latest.get(index, 0) + 1
        latest[index] = value
        page.cancel(ticket)
    page.cancel(pending)
    page.wait(HOST)


def test_words_run_out_with_an_error_and_come_back_only_when_they_are_clear():
    page = flags.Flags()
    words = page.borrow(len(page._spare))
    with pytest.raises(MemoryError, match="destroy some"):
        page.borrow(1)
    page._words[words[0]] = 1
    page.give_back(words[:3])
    with pytest.raises(MemoryError):
        page.borrow(3)
    assert sorted(page.borrow(2)) == words[1:3]
