"""What only large runs do, at a small size: token columns stay in the journal's files, and ranks hash a checkpoint."""

import pickle

import numpy as np
import pytest
import safetensors.numpy

from flows.runtime import checkpointing
from flows.store import checksums
from flows.store.journal import Journal, Round
from stages import Batch, Ragged
from stages.batch import LazyRagged
from stages.ops.call import Outcome
from stages.worker import record_format
from stages.worker.record_format import write_draft
from tests.support.in_process import Interrupted, resume, run, stop_at
from tests.support.results import computed_twice, outcome_of

SMALL = [
    *("runtime.sample_per_episode=6", "runtime.train_global_batch_size=3", "runtime.chunk_size=3"),
    *("sampling.max_new_tokens=4", "data.eval_limit=2", "runtime.offload=never", "runtime.save_episode_interval=1"),
]
ROWS = [[1, 2, 3], [], [4], [5, 6]]


@pytest.fixture
def in_files(monkeypatch):
    monkeypatch.setattr(record_format, "LAZY_FROM_BYTES", 0)


@pytest.fixture(scope="module")
def in_memory(tmp_path_factory):
    return outcome_of(run(tmp_path_factory.mktemp("in-memory"), *SMALL))


def written(folder, stage="a", **columns):
    batch = Batch(columns)
    return Journal(folder).write(Round("train", 1), stage, np.arange(len(batch)), Outcome(batch, {}, [], {}))


def test_a_run_whose_tokens_stay_in_files_is_the_same_run_and_resumes(tmp_path, in_memory, in_files):
    with pytest.raises(Interrupted):
        run(tmp_path, *SMALL, before_step=stop_at(2, "value_update"))
    directory = resume(tmp_path)
    assert outcome_of(directory) == in_memory
    assert not computed_twice(directory)


def test_the_driver_writes_no_token_column_that_a_rank_has_made(tmp_path, monkeypatch, in_files):
    write, by_driver = Journal.write, set()

    def watched(journal, key, stage, rows, outcome):
        by_driver.add(stage)
        return write(journal, key, stage, rows, outcome)

    monkeypatch.setattr(Journal, "write", watched)
    run(tmp_path, *SMALL, "runtime.num_episode=1")
    assert by_driver == {"reward", "advantage", "policy_update", "value_update"}


def test_a_ranks_draft_counts_only_once_the_driver_commits_it(tmp_path, in_files):
    journal, key, rows = Journal(tmp_path / "ranks"), Round("train", 1), np.arange(4)
    outcome = Outcome(Batch({"tokens": Ragged.from_rows(ROWS, np.int32)}))
    journal.path(1).mkdir(parents=True)
    _of_a_lost_rank, draft = (write_draft(journal.chunk(key, "a", rows), outcome) for _ in range(2))
    assert journal.read(key, "a") == []
    record, by_driver = journal.commit(rows, draft), written(tmp_path, **outcome.batch.columns)
    assert (record.file.name, record.file.read_bytes()) == (by_driver.file.name, by_driver.file.read_bytes())
    assert record.outcome.batch["tokens"].tolist() == ROWS
    journal.prune(1)
    assert not journal.path(1).exists()


def test_rows_in_files_behave_as_rows_in_memory(tmp_path, in_files):
    tokens = Ragged.from_rows(ROWS, np.int32)
    stored = written(tmp_path, tokens=tokens).outcome.batch
    assert isinstance(stored["tokens"], LazyRagged)
    joined = Batch.concat([stored, Batch({"tokens": tokens}), stored]).select([11, 1, 4, 0, 0])
    column = pickle.loads(pickle.dumps(joined))["tokens"]
    assert column.tolist() == [[5, 6], [], [1, 2, 3], [1, 2, 3], [1, 2, 3]]
    assert (column.values.dtype, column.values.sum(), column[-1].tolist()) == (np.int32, 29, [1, 2, 3])
    assert column.select(column.lengths == 2).tolist() == [[5, 6]]
    assert joined.select([])["tokens"].values.shape == (0,)


def test_what_is_sent_to_a_rank_does_not_grow_with_the_tokens(tmp_path):
    tokens = Ragged(np.arange(800_000, dtype=np.int32), np.full(100, 8000))
    assert len(pickle.dumps(written(tmp_path, tokens=tokens).outcome.batch)) < tokens.values.nbytes / 100


def test_a_row_that_is_damaged_after_it_was_written_is_not_trained_on(tmp_path, in_files):
    record = written(tmp_path, tokens=Ragged.from_rows([[1], [0x41414141]], np.int32))
    record.file.write_bytes(record.file.read_bytes().replace(b"AAAA", b"AAAB"))
    assert record.outcome.batch["tokens"][0].tolist() == [1]
    with pytest.raises(OSError, match="is damaged"):
        record.outcome.batch.loaded()


def test_the_safetensors_library_reads_a_record_and_writes_one_that_is_read(tmp_path, in_files):
    columns = {
        "tokens": Ragged.from_rows(ROWS, np.int32),
        "mask": Ragged.from_rows(ROWS, bool),
        "experts": Ragged(np.arange(36, dtype=np.int16).reshape(6, 2, 3), np.array([3, 0, 1, 2])),
        "score": np.arange(4.0),
    }
    arrays = safetensors.numpy.load_file(written(tmp_path, **columns).file)
    assert arrays["values/tokens"].tolist() == [1, 2, 3, 4, 5, 6]
    safetensors.numpy.save_file(arrays, file := tmp_path / "theirs.safetensors")
    _, outcome = record_format.decode(file.read_bytes(), file)
    assert {name: outcome.batch[name].tolist() for name in columns} == {
        name: column.tolist() for name, column in columns.items()
    }


@pytest.mark.parametrize("is_damaged", [False, True])
def test_ranks_hash_a_large_checkpoint(tmp_path, monkeypatch, in_memory, is_damaged):
    """The driver hashes only a file that a rank has found damaged, to name it."""
    with pytest.raises(Interrupted):
        run(tmp_path, *SMALL, before_step=stop_at(3, "generation"))
    newest, by_driver, digest = tmp_path / "checkpoints" / "episode-000002", [], checksums.digest
    victim = next(newest.rglob("*.safetensors"))
    if is_damaged:
        victim.write_bytes(victim.read_bytes()[:-4] + b"oops")
    monkeypatch.setattr(checkpointing, "ON_RANKS_FROM_BYTES", 0)
    monkeypatch.setattr(checksums, "digest", lambda file: by_driver.append(file) or digest(file))
    assert outcome_of(resume(tmp_path)) == in_memory
    assert [file for file in by_driver if file.is_relative_to(newest)] == [victim] * is_damaged
