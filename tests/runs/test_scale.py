"""What only large runs do, at a small size: token columns stay in the journal's files, and ranks hash a checkpoint."""

import os
import pickle
import shutil
from unittest.mock import Mock

import numpy as np
import pytest
import safetensors.numpy

from flows.runtime import checkpointing
from flows.store import checksums
from flows.store.journal import Journal, Round
from flows.store.rollouts import EpisodeBatch, Pending
from stages import Batch, Ragged
from stages.batch import LazyRagged
from stages.ops.call import Outcome
from stages.worker import record_format
from stages.worker.record_format import write_draft
from tests.support import rounds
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


def test_a_draft_lends_nothing_from_the_message_that_brought_it(tmp_path, in_files):
    Journal(tmp_path).path(1).mkdir()
    chunk, lent = Journal(tmp_path).chunk(Round("train", 1), "a", np.arange(4)), []
    draft = write_draft(chunk, Outcome(Batch({"tokens": Ragged.from_rows(ROWS, np.int32)})))
    received = pickle.loads(pickle.dumps(draft, protocol=5, buffer_callback=lent.append), buffers=lent)
    assert (lent, received.file, received.outcome.batch["tokens"].lengths.tolist()) == ([], draft.file, [3, 0, 1, 2])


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


@pytest.mark.parametrize("way", ["ahead", "all"])
def test_rounds_whose_tokens_stay_in_files_are_the_same_run_and_resume(tmp_path, monkeypatch, way):
    """The checkpoint that it resumes from is pruned before the last of its rollouts is learnt from."""
    settings = [*rounds.SMALL, *rounds.WAYS[way], "runtime.max_staleness=2", "runtime.eval_episode_interval=0"]
    settings += ["runtime.save_episode_interval=1", "runtime.keep_checkpoints=1"]
    expected, write, held = outcome_of(run(tmp_path / "memory", *settings)), EpisodeBatch.write, set()

    def watched(rollout, journal, episode):
        stored = write(rollout, journal, episode)
        for batch in (rollout.batch, rollout.pending.begun, stored.batch, stored.pending.begun):
            tokens = {name: batch[name] for name in ("response_ids", "token_versions") if len(batch) and name in batch}
            held.update(name for name, one in tokens.items() if type(one) is Ragged or "values" in vars(one))
        return stored

    def before_step(schedule, step):
        schedule.loop.checkpointer.wait()

    monkeypatch.setattr(record_format, "LAZY_FROM_BYTES", 0)
    monkeypatch.setattr(EpisodeBatch, "write", watched)
    with pytest.raises(Interrupted):
        run(tmp_path / "files", *settings, before_step=stop_at(2, "advantage"))
    assert outcome_of(resume(tmp_path / "files", before_step=before_step)) == expected
    assert held == set()


def test_a_rollouts_record_is_the_one_that_was_written_whole(tmp_path, in_files):
    """Earlier releases encoded each batch in memory, as one row of bytes."""
    tokens = Ragged.from_rows(ROWS * 40, np.int32)
    batch = written(tmp_path / "round", tokens=tokens, text=("a", 'é"\n') * 80, score=np.arange(160.0)).outcome.batch
    batch = batch.with_columns(row=({"a": (1, np.int64(2))},) * 160)
    batches = batch, Batch({}), batch.select([3, 0])
    rows = [np.frombuffer(record_format.encode(np.zeros(0), Outcome(one)), np.uint8) for one in batches]
    state = {"pending": {"position": 1, "next_group": 2, "first_version": 0, "states": {}}, "metrics": {}, "scoring": 0}
    outcome, old = Outcome(Batch({"batches": Ragged.from_rows(rows, np.uint8)}), state=state), Journal(tmp_path / "old")
    whole = old.write(Round("rollout", 1), "result", np.zeros(1, np.int64), outcome).file

    streamed = EpisodeBatch(batch, Pending(1, 2, 0, ready=batches[2]), {}, 0).write(Journal(tmp_path / "new"), 1)
    assert streamed.record.file.name == whole.name
    assert streamed.record.file.read_bytes() == whole.read_bytes()
    shutil.rmtree(tmp_path / "round")
    for rollout in (streamed, EpisodeBatch.read(old, 1)):
        assert list(rollout.batch.columns) == ["text", "row", "score", "tokens"]
        assert (rollout.batch["tokens"].tolist(), rollout.batch["row"][0]) == (ROWS * 40, {"a": [1, 2]})
        assert rollout.pending.ready["tokens"].tolist() == [[5, 6], [1, 2, 3]]
        assert rollout.record.sha256 == record_format.digest(whole)


@pytest.mark.parametrize("has_links", [True, False])
def test_a_checkpoints_rollout_outlives_the_journal(tmp_path, monkeypatch, in_files, has_links):
    batch, journal = Batch({"tokens": Ragged.from_rows(ROWS, np.int32)}), Journal(tmp_path / "journal")
    rollout = EpisodeBatch(batch, Pending(1, 2, 0), {}, 0).write(journal, 1)
    if not has_links:
        monkeypatch.setattr(os, "link", Mock(side_effect=PermissionError))
    file, sha256 = rollout.save(tmp_path / "checkpoint" / "saved")
    journal.prune(1)
    assert record_format.digest(file) == sha256
    assert EpisodeBatch.decode(file, file.read_bytes()).batch["tokens"].tolist() == ROWS


def test_rows_in_files_are_extended_unread_and_sent_without_the_other_rows(tmp_path, in_files):
    stored = written(tmp_path, tokens=Ragged.from_rows(ROWS, np.int32))
    long = Ragged.from_rows([[7], [], [8] * 100_000, [9]], np.int32)
    column = stored.outcome.batch["tokens"].extended(long).extended(stored.outcome.batch["tokens"])
    assert len(sent := pickle.dumps(column.select(np.array([3, 1, 0])))) < 10_000
    assert pickle.loads(sent).tolist() == [[5, 6, 9, 5, 6], [], [1, 2, 3, 7, 1, 2, 3]]
    assert len(pickle.dumps(LazyRagged.joined([column, long]).select(np.array([0, 4])))) < 10_000
    stored.discard()
    with pytest.raises(FileNotFoundError):
        column[0]
