"""The parts of a recording that need no GPU. test_timing.py replays real ones."""

import struct

import pytest

from warpsmith.judge.replay.recording import Argument, Memset, Node, Recording, streams_of


def test_pointers_move_and_other_words_stay():
    data = struct.pack("<QQQi", 0x7000_0010, 12, 0x7000_0000, -1)
    argument = Argument.of(data, lambda word: (1, word - 0x7000_0000) if word >> 8 == 0x70_0000 else None)
    argument = Argument.model_validate_json(argument.model_dump_json())
    assert argument.relocated(lambda address: 0x900 + address[1]) == struct.pack("<QQQi", 0x910, 12, 0x900, -1)


@pytest.mark.parametrize(
    ("after", "streams"),
    [([[], [0], [1]], [0, 0, 0]), ([[], [0], [0], [2, 1]], [0, 0, 1, 0]), ([[], [], [1], [0, 2]], [0, 1, 1, 0])],
    ids=["a chain", "a fork", "two roots"],
)
def test_independent_launches_get_streams_of_their_own(after, streams):
    assert streams_of([Node(after=earlier, work=None) for earlier in after]) == streams


def test_a_recording_is_plain_json():
    fill = Memset(target=(1, 8), value=0, element_bytes=4, count=2)
    recording = Recording(nodes=[Node(after=[], work=fill)], outputs=[((1, 8), False)], cubins=[], regions=[16])
    assert Recording.model_validate_json(recording.model_dump_json()) == recording
