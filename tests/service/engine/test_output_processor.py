"""Incremental detokenization and stop strings."""

from hypothesis import given
from hypothesis import strategies as st

from latentserve.service.engine.output_processor import TextStream


def test_a_character_split_over_tokens_comes_whole():
    stream = TextStream([])
    assert [stream.push(piece) for piece in (b"a\xf0\x9f", b"\x98", b"\x80b", b"\xe2")] == ["a", "", "😀b", ""]
    assert stream.flush() == ""


def test_text_is_held_back_until_the_match_fails():
    stream = TextStream(["END"])
    assert [stream.push(piece) for piece in (b"aE", b"N", b"x", b"EN")] == ["a", "", "ENx", ""]
    assert (stream.flush(), stream.stopped) == ("EN", None)


@given(st.lists(st.text("abé", min_size=1, max_size=4)), st.lists(st.text("abé", min_size=1, max_size=4), max_size=3))
def test_the_text_ends_before_the_first_stop_however_it_is_cut(pieces, stops):
    whole = "".join(pieces)
    expected = whole
    for end in range(len(whole), 0, -1):
        for stop in sorted(stops, key=len):
            if whole[:end].endswith(stop):
                expected = whole[: end - len(stop)]
    stream = TextStream(stops)
    assert "".join(stream.push(piece.encode()) for piece in pieces if not stream.stopped) + stream.flush() == expected
