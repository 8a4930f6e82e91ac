"""How much a rank asks of a store that it has to poll."""

import os

import numpy as np
import pytest

import closeranks as cr
from closeranks import _native
from ranks import run_ranks


class RecordingStore:
    lost = False

    def __init__(self, folder):
        self.folder, self.written, self.read = folder, [], set()

    def set(self, key, value):
        self.written.append(key)
        (draft := self.folder / str(os.getpid())).write_bytes(value)
        draft.rename(self.folder / key.encode().hex())

    def get(self, key):
        self.read.add(key)
        path = self.folder / key.encode().hex()
        return path.read_bytes() if path.exists() else None


def test_the_keys_that_a_rank_uses_do_not_grow_with_the_job(tmp_path):
    def keys_of_a_job(size):
        def body(rank):
            store = RecordingStore(folder)
            comm = _native.join_through(store, rank, list(range(size)), 60)
            assert comm.all_gather(np.array([rank])).tolist() == list(range(size))
            return len(store.written), len(store.read)

        (folder := tmp_path / str(size)).mkdir()
        return set(run_ranks(size, body, env={"CLOSERANKS_TRANSPORT": "tcp"})[1:])

    assert keys_of_a_job(12) == keys_of_a_job(2)


@pytest.mark.parametrize("first_to_give_up", [0, 1])
def test_every_rank_names_the_absent(tmp_path, first_to_give_up):
    def body(process):
        rank = [0, 1, 3][process]
        timeout = 1 if rank == first_to_give_up else 1.5 if rank == 0 else 60
        with pytest.raises(cr.Timeout, match=r"waiting for ranks 2, 4$") as caught:
            _native.join_through(RecordingStore(tmp_path), rank, [10, 11, 12, 13, 14], timeout)
        assert caught.value.members == [12, 14]

    run_ranks(3, body, timeout=30)
