import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from actors.kernels.interface import Chunk, ForwardBatch
from actors.kernels.tables import BlockTables
from actors.protocol import SamplingParams

CPU, SIZE = torch.device("cpu"), 4


def decode(id, blocks):
    stop = SIZE * len(blocks)
    return Chunk(id, range(stop), 1, stop - 1, stop, blocks, SamplingParams())


@pytest.fixture
def sent(monkeypatch):
    """The blocks of each transfer."""
    blocks = []
    monkeypatch.setattr(
        "actors.kernels.tables.send", lambda both, _: blocks.append(both[1].tolist()) or both
    )
    return blocks


# For each request of a step: the blocks that it keeps, those that it gets, and whether it ends.
CHANGE = st.tuples(st.integers(0, 9), st.lists(st.integers(0, 2**31 - 1), min_size=1, max_size=3))
STEP = st.dictionaries(st.sampled_from("abcdef"), st.tuples(CHANGE, st.booleans()), min_size=1)


@given(st.sampled_from([None, (3, 5), (6, 12)]), st.lists(STEP, max_size=12))
def test_the_device_holds_each_chunks_blocks_whatever_came_before(shape, steps):
    tables, running = BlockTables(SIZE, CPU, shape), {}
    address = tables.tensor.data_ptr()
    for step in steps:
        for id, ((kept, more), _) in step.items():
            before = running.get(id) or Chunk(id, [], 0, 0, 0, [], SamplingParams())
            running[id] = decode(id, before.blocks[:kept] + more)
            running[id].synced = min(before.synced, kept)
        batch = tables.pack(chunks := [running[id] for id in step])
        assert batch.resident or shape == (3, 5)
        held = batch.resident.tables if batch.resident else batch.block_table
        for chunk, row in zip(chunks, batch.table_rows, strict=True):
            assert held[row, : len(chunk.blocks)].tolist() == chunk.blocks
        assert np.array_equal(batch.slot_mapping, ForwardBatch.pack(chunks, SIZE).slot_mapping)
        tables.forget([running.pop(id).request_id for id, (_, ends) in step.items() if ends])
    assert not shape or tables.tensor.data_ptr() == address


def test_a_step_sends_only_what_changed(sent):
    tables, chunk = BlockTables(SIZE, CPU, (2, 8)), decode("a", [5, 6, 7])
    tables.pack([chunk])
    tables.pack([chunk])
    chunk.start, chunk.stop, chunk.tokens, chunk.blocks = 12, 13, range(13), [5, 6, 7, 8]
    tables.pack([chunk, decode("b", [1])])
    chunk.blocks[2], chunk.synced = 9, 2
    tables.pack([chunk])
    tables.forget(["b", "unknown"])
    tables.pack([decode("c", [2])])  # in the row that is free again
    tables.pack([chunk])
    assert sent == [[5, 6, 7], [8, 1], [9, 8], [2]]


def test_changes_that_could_not_be_sent_are_sent_when_the_step_is_repeated(monkeypatch):
    tables, chunk = BlockTables(SIZE, CPU, (1, 2)), decode("a", [5, 6])
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("actors.kernels.tables.send", lambda *_: 1 / 0)
        tables.pack([chunk])
    assert tables.pack([chunk]).resident.tables.tolist() == [[5, 6]]


def test_a_chunk_that_other_tables_have_seen_is_sent_from_where_these_end():
    chunks = decode("a", [5]), decode("a", [5, 6])
    for tables in BlockTables(SIZE, CPU, (1, 2)), BlockTables(SIZE, CPU, (1, 2)):
        for chunk in chunks:
            tables.pack([chunk])
        assert tables.tensor.tolist() == [[5, 6]]


def test_chunks_with_one_id_do_not_share_a_row():
    batch = BlockTables(SIZE, CPU).pack([decode("a", [1]), decode("a", [2])])
    assert batch.block_table[batch.table_rows, 0].tolist() == [1, 2]
