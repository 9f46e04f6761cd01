"""`attach`: the three ways to loop, and the ways to leave the block."""

import contextlib
import os
import random
import signal

import numpy as np
import pytest

import keepstep
from keepstep.events.types import Committed, Restored
from support import ranks
from support.checkpoints import digest, events, live_steps


class Crash(Exception):
    pass


class Shuffled:
    """Seven batches, in an order that comes from the global generator."""

    def __iter__(self):
        return iter(np.random.permutation(7).tolist())


def train(run_dir, way, total=20, save_at=None, crash_at=None):
    random.seed(1)
    np.random.seed(2)
    w, rng, seen = np.zeros(8), np.random.default_rng(3), {"batches": []}

    def work(run, step, batch=0):
        if step == crash_at:
            raise Crash
        w[:] = 0.9 * w + rng.normal(size=8) + random.random() + np.random.rand() + batch
        seen["batches"].append((step, batch))
        if step + 1 == save_at:
            run.save()

    state = {"w": w, "rng": rng, "seen": seen}
    with contextlib.suppress(Crash), keepstep.attach(state, directory=run_dir) as run:
        if way == "steps":
            for step in run.steps(total):
                work(run, step)
        elif way == "batches":
            for step, batch in run.batches(Shuffled(), steps=total):
                work(run, step, batch)
        else:
            while run.step < total:
                work(run, run.step)
                run.step_done()
    return run.resumed_from, digest([w, seen])


@pytest.mark.parametrize(
    ("way", "save_at"),
    [("steps", 9), ("own", 9), ("batches", 3), ("batches", 7), ("batches", 9), ("batches", 14)],
)
def test_a_resumed_loop_ends_like_an_undisturbed_one(tmp_path, way, save_at):
    _, expected = train(tmp_path / "calm", way)
    train(tmp_path / "run", way, save_at=save_at, crash_at=save_at + 2)
    assert train(tmp_path / "run", way) == (save_at, expected)


def test_an_exception_saves_nothing(tmp_path):
    train(tmp_path, "steps", save_at=4, crash_at=10)
    assert live_steps(tmp_path) == [4]


def test_a_finished_loop_takes_no_step_and_saves_nothing_again(tmp_path):
    _, first = train(tmp_path, "batches")
    assert train(tmp_path, "batches") == (20, first)
    assert [event.step for event in events(tmp_path, Committed)] == [20]


def test_each_start_says_its_step_and_restart_count(tmp_path, capsys):
    train(tmp_path, "steps", save_at=4, crash_at=6)
    train(tmp_path, "steps")
    said = capsys.readouterr().err
    assert "started at step 0, restart count 0" in said
    assert "resumed from step 4, restart count 1" in said
    assert [(e.generation, e.step) for e in events(tmp_path, Restored)] == [(1, 0), (2, 4)]


@pytest.mark.parametrize(("before_the_update", "steps"), [(True, 5), (False, 6)])
def test_break_commits_the_steps_whose_update_was_made(tmp_path, before_the_update, steps):
    w = np.zeros(4)
    with keepstep.attach({"w": w}, directory=tmp_path) as run:
        for step in run.steps(100):
            if step == 5 and before_the_update:
                break
            w += 1
            if step == 5:
                break
    w[:] = -1
    with keepstep.attach({"w": w}, directory=tmp_path) as run:
        assert (run.resumed_from, w[0]) == (steps, steps)


def test_a_batch_that_break_left_unused_comes_again(tmp_path):
    def loop(stop_at):
        w, used = np.zeros(4), []
        with keepstep.attach({"w": w, "used": used}, directory=tmp_path) as run:
            for step, batch in run.batches(list("abcde"), epochs=2):
                if step == stop_at:
                    break
                w += 1
                used.append(batch)
        return "".join(used)

    assert loop(3) == "abc"
    assert loop(None) == "abcdeabcde"


def test_epochs_end_the_loop_and_reach_the_sampler(tmp_path):
    class Loader:
        def set_epoch(self, epoch):
            self.epoch = epoch

        def __iter__(self):
            return iter([self.epoch] * 2)

    with keepstep.attach(directory=tmp_path) as run:
        seen = [(step, batch, run.epoch) for step, batch in run.batches(Loader(), epochs=2)]
    assert seen == [(0, 0, 0), (1, 0, 0), (2, 1, 1), (3, 1, 1)]


def test_two_loaders_in_turn_each_keep_their_place(tmp_path):
    def loop(crash_at):
        used = []
        with contextlib.suppress(Crash), keepstep.attach({"u": used}, directory=tmp_path) as run:
            for loader, steps in ((list("abc"), 4), (list("xyz"), 9)):
                for step, batch in run.batches(loader, steps=steps):
                    if step == crash_at:
                        raise Crash
                    used.append(batch)
                    run.save()
        return "".join(used)

    assert loop(6) == "abcaxy"
    assert loop(None) == "abcaxyzxy"


def test_replaying_is_true_on_the_steps_that_were_done_before(tmp_path):
    train(tmp_path, "steps", save_at=4, crash_at=8)
    state = {"w": np.zeros(8), "rng": np.random.default_rng(), "seen": {"batches": []}}
    with keepstep.attach(state, directory=tmp_path) as run:
        assert [step for step in run.steps(12) if run.replaying] == [4, 5, 6, 7]


def test_an_interval_in_steps_saves_at_its_multiples(tmp_path):
    with keepstep.attach(directory=tmp_path, interval="50steps") as run:
        for _ in run.steps(2010):
            np.linalg.det(np.ones((60, 60)))
    *periodic, final = (event.step for event in events(tmp_path, Committed))
    assert (periodic[0], final) == (50, 2010)
    assert all(step % 50 == 0 for step in periodic)


def one_asks(rank, run_dir):
    with keepstep.attach(directory=run_dir) as run:
        for step in run.steps(10**9):
            if (rank, step) == (1, 3):
                run.save_soon()
            if live_steps(run_dir):
                raise SystemExit(9)


def test_one_rank_can_have_all_of_them_save(tmp_path):
    ranks.launch(one_asks, 2, tmp_path)
    assert min(live_steps(tmp_path)) > 3


def unequal(rank, run_dir):
    attached = keepstep.attach(directory=run_dir)
    with pytest.raises(keepstep.UnequalStepsError) as raised, attached as run:
        list(run.steps(5 + rank))
    return str(raised.value)


def test_ranks_that_take_unequal_steps_are_told_so(tmp_path):
    for message in ranks.results(unequal, 2, tmp_path):
        assert "rank 0 left the loop after step 5" in message
    assert live_steps(tmp_path) == []


def terminated(rank, run_dir):
    w = np.zeros(1)
    with keepstep.attach({"w": w}, directory=run_dir) as run:
        if run.resumed_from:
            return run.resumed_from, w[0]
        for step in run.steps(10**9):
            w += 1
            if (rank, step) == (1, 3):
                os.kill(os.getpid(), signal.SIGTERM)
    print("fell through")
    return None


def test_sigterm_to_one_rank_saves_and_ends_them_all(tmp_path):
    ended = ranks.launch(terminated, 2, tmp_path)
    assert [rank.code for rank in ended] == [143, 143]
    assert not any("fell through" in rank.output for rank in ended)
    (step,) = live_steps(tmp_path)
    assert ranks.results(terminated, 2, tmp_path) == [(step, step)] * 2


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda run: list(run.steps(-1)), "total is -1"),
        (lambda run: list(run.batches([1])), "needs steps=... or epochs=..."),
        (lambda run: list(run.batches([], steps=1)), "gave no batch in epoch 0"),
        (lambda run: list(run.batches(iter([1]), epochs=2)), "can be read only once"),
        (lambda run: [run.step_done() for _ in run.steps(1)], "do not call step_done"),
        (lambda run: run.phase("eval", 0).__enter__(), "deadline_s is 0"),
    ],
)
def test_misuse_of_a_run_is_named(tmp_path, misuse, message):
    with pytest.raises(keepstep.InputError) as raised, keepstep.attach(directory=tmp_path) as run:
        misuse(run)
    assert message in str(raised.value)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"directory": None}, "does not know where to save"),
        ({"directory": 3}, "must be a path"),
        ({"interval": "often"}, "'often' is not a duration"),
        ({"keep": 2}, "must be at least 3"),
        ({"keep_every": "auto"}, "not 'auto'"),
        ({"max_writers": 0}, "must be at least 1"),
        ({"stripe_count": 0}, "stripe_count is 0"),
        ({"lineage": "v3"}, "must be a dict"),
    ],
)
def test_a_bad_argument_is_named_before_anything_is_written(tmp_path, options, message):
    with pytest.raises(keepstep.InputError, match=message):
        keepstep.attach(**{"directory": tmp_path / "run", **options})
    assert not (tmp_path / "run").exists()


def test_a_run_outside_its_block_says_so(tmp_path):
    run = keepstep.attach(directory=tmp_path)
    with pytest.raises(keepstep.RunError, match="in a with block"):
        run.step_done()
    with run:
        pass
    with pytest.raises(keepstep.RunError, match="has ended"):
        run.step_done()
