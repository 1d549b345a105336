"""The client for asyncio, against the blocking one."""

import asyncio
import inspect
import signal
import sys

import pytest

import kvrelay
from harness.calls import GREEDY, ids, user
from harness.processes import eventually, output_of
from harness.workers import targets

QUESTION = user("What is a page?")
# Far longer than any test waits.
ENDLESS = {"max_tokens": 10**6, "ignore_eos": True, "window": kvrelay.Window(1, 2)}


def run(target, function):
    """Runs `function(client)` in a new event loop."""

    async def main():
        async with kvrelay.AsyncClient(target) as client:
            return await function(client)

    return asyncio.run(main())


@pytest.mark.parametrize("name", ["Client", "Session", "Interaction"])
def test_it_has_every_method_of_the_blocking_class_with_the_same_parameters(name):
    def methods(owner):
        return {
            name: list(inspect.signature(method).parameters)
            for name, method in inspect.getmembers(owner, inspect.isfunction)
            if not name.startswith("_")
        }

    assert methods(getattr(kvrelay, f"Async{name}")) == methods(getattr(kvrelay, name))


def test_calls_streams_and_errors_are_those_of_the_blocking_client(client, target):
    async def ask(own):
        with pytest.raises(kvrelay.InvalidArgumentError, match="top_p"):
            await own.generate(QUESTION, top_p=7)
        pieces = [piece async for piece in own.stream(QUESTION, **GREEDY)]
        return await own.generate(QUESTION, **GREEDY), kvrelay.join_pieces(pieces)

    expected = client.generate(QUESTION, **GREEDY).choices
    assert [reply.choices for reply in run(target, ask)] == [expected, expected]


def test_a_session_is_forked_moved_through_a_file_and_injected_into(client, target, path):
    async def use(own):
        session = await own.create_session("ada")
        await session.append(ids(20))
        async with await session.fork(length=12) as twin:
            await own.export_sessions([twin], path)
        (copy,) = await own.import_sessions(path, ["copy"])
        async with copy.interact([9], max_tokens=5, ignore_eos=True) as answer:
            async for _ in answer:
                pass
            await answer.inject([7, 8], at_token=1)
        return answer.token_ids

    output = run(target, use)
    assert output[1:3] == [7, 8]
    assert {info.name for info in client.list_sessions().sessions} == {"ada", "copy"}
    assert client.find_session("copy").contents().token_ids == [*ids(20)[:12], 9, *output]


async def read_all(pieces):
    async for _ in pieces:
        pass


@pytest.mark.parametrize(
    "start",
    [
        lambda client: client.generate(QUESTION, **ENDLESS),
        lambda client: client.generate_batch([QUESTION] * 9, concurrency=1, **ENDLESS),
        lambda client: read_all(client.stream(QUESTION, **ENDLESS)),
    ],
    ids=["generate", "batch", "stream"],
)
def test_many_calls_run_at_once_and_cancelling_their_tasks_ends_them_on_the_worker(fleet, start):
    worker = fleet.decode()

    async def start_and_cancel(client):
        tasks = [asyncio.create_task(start(client)) for _ in range(40)]
        await asyncio.to_thread(
            eventually, lambda: worker.metric("requests", state="running") == 40
        )
        for task in tasks:
            task.cancel()
        await asyncio.to_thread(worker.await_no_requests)
        assert all(task.cancelled() for task in tasks)

    run(worker.grpc, start_and_cancel)
    assert worker.metric("requests_ended_total", outcome="cancelled") == 40


def test_cancelling_a_task_that_reads_an_interaction_leaves_its_session_as_it_was(fleet):
    worker = fleet.decode()

    async def start_and_cancel(client):
        session = await client.create_session()
        with worker.frozen():
            answer = session.interact(QUESTION)
            with pytest.raises(asyncio.TimeoutError):
                await asyncio.wait_for(answer.until("no such text"), 0.2)
        # This would find the session busy if the interaction were still open.
        await session.append([5, 6])
        return await session.contents()

    assert run(worker.grpc, start_and_cancel).token_ids == [5, 6]


def test_a_stream_that_is_dropped_is_cancelled(fleet):
    worker = fleet.decode()

    async def read_one(client):
        async for _ in client.stream(QUESTION, **ENDLESS):
            break
        await asyncio.to_thread(worker.await_no_requests)

    run(worker.grpc, read_one)
    assert worker.metric("requests_ended_total", outcome="cancelled") == 1


def test_a_forked_child_can_use_a_new_client():
    code = """
import asyncio, kvrelay, os
asyncio.run(kvrelay.AsyncClient().close())
if os.fork() == 0:
    asyncio.run(asyncio.wait_for(kvrelay.AsyncClient().close(), 10))
    print("closed", flush=True)
    os._exit(0)
os.wait()
"""
    assert output_of(sys.executable, "-c", code) == "closed\n"


def test_a_stream_resumes_on_another_worker(fleet, alone):
    workers = [fleet.decode(), fleet.decode()]
    options = ENDLESS | {"max_tokens": 3000, "seed": 1}

    async def read(client):
        pieces = []
        async for piece in client.stream(QUESTION, **options):
            if not pieces:
                workers[0].stop(signal.SIGKILL)
            pieces.append(piece)
        return kvrelay.join_pieces(pieces)

    assert run(targets(workers), read).token_ids == alone.generate(QUESTION, **options).token_ids
    assert workers[1].metric("requests_ended_total", outcome="ok") == 1
