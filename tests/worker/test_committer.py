import asyncio
import time

import pytest

from postroom.worker import pacing
from postroom.worker.committer import Committer


class Rounds:
    """A store that notes which writes shared a commit."""

    def __init__(self):
        self.committed = []

    def together(self, operations):
        self.committed.append([])
        return operations()

    def write(self, items):
        self.committed[-1] += items
        return items


@pytest.fixture
def patient(monkeypatch):
    monkeypatch.setattr(pacing, "LINGER_SECONDS", 3600)


def run(scenario):
    async def main():
        committer = Committer(rounds)
        await scenario(committer, rounds.write)
        await committer.close()

    rounds = Rounds()
    asyncio.run(main())
    return rounds.committed


def ignore(item, answer):
    pass


def test_a_result_shares_the_commit_of_the_mark_that_follows_it(patient):
    async def scenario(committer, write):
        committer.ask(write, "result", ignore, is_followed=True)
        await asyncio.sleep(0.02)
        await committer.submit(write, "mark")

    assert run(scenario) == [["result", "mark"]]


def test_a_result_is_committed_though_no_mark_follows_after_all():
    async def scenario(committer, write):
        answered = asyncio.Event()
        committer.ask(write, "result", lambda *_: answered.set(), is_followed=True)
        await answered.wait()

    assert run(scenario) == [["result"]]


def test_one_client_alone_holds_up_no_claim(patient):
    async def scenario(committer, write):
        await committer.submit_for_client(write, "mail")
        await committer.submit(write, "claim")

    assert run(scenario) == [["mail"], ["claim"]]


def test_in_a_stream_of_mail_the_worker_shares_the_clients_commits(patient):
    async def scenario(committer, write):
        await committer.submit_for_client(write, "first")
        await committer.submit_for_client(write, "second")
        claim = committer.submit(write, "claim")
        await asyncio.sleep(0.02)
        await committer.submit_for_client(write, "third")
        await claim

    assert run(scenario) == [["first"], ["second"], ["claim", "third"]]


def test_a_loop_that_never_rests_does_not_keep_a_write_waiting():
    async def scenario(committer, write):
        mark = committer.submit(write, "mark")
        while not mark.done():
            time.sleep(2 * pacing.IDLE_TURN_SECONDS)
            await asyncio.sleep(0)

    assert run(scenario) == [["mark"]]


def test_an_answer_in_no_hurry_comes_during_the_next_commit(patient, monkeypatch):
    monkeypatch.setattr("postroom.worker.committer.LONGEST_HOLD_SECONDS", 3600)
    answered = []

    async def scenario(committer, write):
        committer.in_spare_time = lambda: answered.append("spare time")
        committer.ask(write, "result", lambda item, _: answered.append(item), is_followed=True)
        answered.append(await committer.submit(write, "mark"))
        answered.append(await committer.submit(write, "next mark"))

    run(scenario)
    assert answered[:3] == ["mark", "result", "spare time"]


def test_a_failure_is_never_held_back(patient, monkeypatch):
    monkeypatch.setattr("postroom.worker.committer.LONGEST_HOLD_SECONDS", 3600)
    failure, answered = ValueError(), []

    async def scenario(committer, write):
        committer.ask(lambda _: [failure], "result", lambda _, a: answered.append(a), True)
        await committer.submit(write, "mark")
        assert answered == [failure]

    run(scenario)


def test_spare_time_work_that_fails_holds_up_no_answer():
    async def scenario(committer, write):
        asyncio.get_running_loop().set_exception_handler(lambda loop, context: None)
        committer.in_spare_time = lambda: 1 / 0
        committer.ask(write, "result", ignore, is_followed=True)

    assert run(scenario) == [["result"]]
