import numpy as np

from fairderm.data.row_cache import RowCache

ROWS = np.arange(24, dtype=np.float16).reshape(4, 2, 3)


def test_rows_come_from_arrays_and_from_checkpoint(tmp_path):
    cache = RowCache(tmp_path / "checkpoint")
    cache.add_array(["a", None], ROWS[:2])
    assert not cache.checkpoint_path.exists()
    for row, key in enumerate("cd", 2):
        cache.append_rows([key], ROWS[row : row + 1])
        assert np.array_equal(cache[key], ROWS[row])
    assert np.array_equal([cache[key] for key in "acd"], ROWS[[0, 2, 3]])
    assert None not in cache


def test_partial_record_of_killed_process_is_discarded(tmp_path):
    path = tmp_path / "checkpoint"
    RowCache(path).append_rows(["a", "b"], ROWS[:2])
    path.write_bytes(path.read_bytes()[:-5])
    cache = RowCache(path)
    assert "b" not in cache
    cache.append_rows(["c"], ROWS[2:3])
    assert np.array_equal([RowCache(path)[key] for key in "ac"], ROWS[[0, 2]])


def test_checkpoint_without_complete_record_is_empty(tmp_path):
    path = tmp_path / "checkpoint"
    RowCache(path).append_rows(["a"], ROWS[:1])
    path.write_bytes(path.read_bytes()[:-5])
    assert "a" not in RowCache(path)
