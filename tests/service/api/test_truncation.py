"""Where `truncation: "auto"` may cut a history, and how it divides one into segments."""

import pytest

from latentserve.service.api.chat.truncation import Cut, find_cuts, kept_after, segment_starts

MESSAGES = {
    "s": {"role": "system"},
    "u": {"role": "user"},
    "a": {"role": "assistant"},
    "1": {"role": "assistant", "tool_calls": [{}]},
    "2": {"role": "assistant", "tool_calls": [{}, {}]},
    "r": {"role": "tool"},
}


def history(letters):
    return [MESSAGES[letter] for letter in letters]


@pytest.mark.parametrize(
    ("letters", "kept"),
    [
        ("uauau", ["uauau", "uau", "u"]),
        ("uasua", ["uasua", "ua"]),
        ("u2rr1r1r", ["u2rr1r1r", "u1r1r", "u1r"]),  # the task stays with the later steps
        ("u11rrau", ["u11rrau", "uau", "u"]),
        ("u2ruru", ["u2ruru", "u"]),  # the user spoke between two results
        ("u1uau", ["u1uau", "uau", "u"]),  # a call that was never answered
        ("u1ruru", ["u1ruru", "uru", "u"]),  # a result of no call
    ],
)
def test_a_call_stays_with_its_results(letters, kept):
    messages = history(letters)
    assert [kept_after(cut, messages) for cut in find_cuts(messages)] == list(map(history, kept))


def test_segments_keep_their_starts_as_the_history_grows_and_a_long_turn_is_one_alone():
    sizes = [4, 4, 4, 30, 1, 9, 1]
    cuts = list(map(Cut, range(7)))
    for length in range(1, 8):
        starts = segment_starts(cuts[:length], sizes[:length], 10)
        assert [cut.start for cut in starts] == [start for start in (0, 2, 3, 4, 6) if start < length]
