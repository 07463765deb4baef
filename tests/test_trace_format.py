"""Rings, notes and snapshots: what is read is what was written, or is known to be damaged."""

import mmap
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ncclwatch.model.columns import Columns
from ncclwatch.model.ops import State
from ncclwatch.trace.header import HEADER_SIZE, SLOT_SIZE, Header, Pulse
from ncclwatch.trace.members import from_runs, to_runs
from ncclwatch.trace.notes import Note, NoteWriter, decode, read_notes
from ncclwatch.trace.slots import ISSUE, SlotWriter, read_slots, without_unused_slots

SLOTS = 8


def read_records(ring):
    fields, damaged = read_slots(ring)
    return Columns.of(fields).table(), damaged


def entry(index, must_stay=False):
    issue = ISSUE.pack(index, index, 100 + index, 7 * index, 0, 1, 2, 0, 0, 1, -1, 1, 10, 1)
    return SimpleNamespace(
        index=index,
        seq=index,
        blocked_ns=0,
        finished_ns=0,
        state=State.PENDING,
        awaited=1,
        overlap=0,
        issue=issue,
        must_stay=must_stay,
    )


def ring_of(entries):
    writer = SlotWriter(mmap.mmap(-1, HEADER_SIZE + SLOTS * SLOT_SIZE), SLOTS)
    for one in entries:
        writer.append(one)
    return writer


def content(writer):
    return without_unused_slots(writer.memory[HEADER_SIZE:])


@given(st.integers(0, 40))
def test_a_ring_holds_its_latest_records_in_order(count):
    records, damaged = read_records(content(ring_of(map(entry, range(1, count + 1)))))
    assert records["index"].tolist() == list(range(1, count + 1))[-SLOTS:]
    assert records["numel_in"].tolist() == (7 * records["index"]).tolist()
    assert damaged == 0


def test_a_record_that_must_stay_is_stepped_over():
    writer = ring_of(entry(index, must_stay=index == 2) for index in range(1, 101))
    assert read_records(content(writer))[0]["index"].tolist() == [2, *range(94, 101)]


def test_a_ring_full_of_such_records_still_takes_new_ones():
    writer = ring_of(entry(index, must_stay=True) for index in range(1, 101))
    assert read_records(content(writer))[0]["index"][-1] == 100


@pytest.mark.parametrize("written", range(SLOT_SIZE + 1))
def test_a_half_written_record_is_never_misread(written):
    writer = ring_of(map(entry, range(1, SLOTS + 1)))
    before = content(writer)
    writer.append(entry(SLOTS + 1))
    records, damaged = read_records(content(writer)[:written] + before[written:])
    assert len(records) + damaged == SLOTS
    assert records["numel_in"].tolist() == (7 * records["index"]).tolist()
    assert records["seq"].tolist() == records["index"].tolist()


@given(st.integers(0, SLOTS * SLOT_SIZE - 1), st.integers(1, 255))
def test_a_changed_byte_costs_one_record_or_one_outcome(position, flip):
    ring = bytearray(content(ring_of(map(entry, range(1, SLOTS + 1)))))
    intact = set(read_records(bytes(ring))[0].tolist())
    ring[position] ^= flip
    records, damaged = read_records(bytes(ring))
    known = records[records["state"] != State.UNKNOWN]
    assert set(known.tolist()) < intact
    assert (len(known), len(records) + damaged) == (SLOTS - 1, SLOTS)


def test_a_late_outcome_cannot_land_on_the_next_owner_of_its_slot():
    first, *rest = map(entry, range(1, SLOTS + 2))
    writer = ring_of([first, *rest])
    first.state = State.FINISHED
    assert not writer.update(first)
    assert set(read_records(content(writer))[0]["state"]) == {State.PENDING}


@given(st.lists(st.tuples(st.integers(0, 3), st.text(max_size=20)), max_size=200))
def test_the_newest_wanted_notes_survive_every_switch_of_areas(writes):
    header = Header(slots=0, note_area_size=2048, note_areas=2, started_ns=0)
    memory = mmap.mmap(-1, header.file_size)
    writer = NoteWriter(memory, header, lambda: [(Note.GROUP, number) for number in range(4)])
    for serial, (note_id, text) in enumerate(writes):
        writer.put(Note.GROUP, note_id, text)
        writer.put(Note.STACK, serial, "filler")
    notes, _ = read_notes(memory[HEADER_SIZE : HEADER_SIZE + 2048], memory[HEADER_SIZE + 2048 :])
    groups = {n: decode(payload) for (kind, n), payload in notes.items() if kind == Note.GROUP}
    assert groups == dict(writes)


def test_a_torn_pulse_reads_as_none():
    head = bytes(64) + Pulse(1, 2, 3, 4, 5.0).pack()
    assert Pulse.unpack(head) == Pulse(1, 2, 3, 4, 5.0)
    assert Pulse.unpack(head[:70] + b"\xff" + head[71:]) == Pulse()


@given(st.lists(st.integers(0, 30), unique=True))
def test_members_keep_their_order(ranks):
    assert from_runs(to_runs(ranks)) == tuple(ranks)


def test_regular_groups_take_one_run():
    assert to_runs(range(3, 131072, 8)) == [[3, 131075, 8]]
