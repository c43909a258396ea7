import asyncio

from afd_operator.kube.queue import WorkQueue


async def test_a_key_waits_once_and_never_goes_to_two_workers():
    queue = WorkQueue()
    for key in "aab":
        queue.add(key)
    assert await queue.take() == "a"
    for key in "aac":
        queue.add(key)
    assert [await queue.take(), await queue.take()] == ["b", "c"]
    queue.done("a")
    queue.add("d")
    assert [await queue.take(), await queue.take()] == ["a", "d"]


async def test_retries_slow_down_and_a_success_resets_them():
    queue, delays = WorkQueue(), []
    for failed in [True] * 10 + [False, True]:
        queue.add("a")
        delays.append(queue.done(await queue.take(), failed=failed))
    assert delays == [0.25, 0.5, 1, 2, 4, 8, 16, 32, 60, 60, None, 0.25]


async def test_a_key_comes_back_when_asked_to():
    queue = WorkQueue()
    queue.add("a")
    queue.done(await queue.take(), again_in=0)
    assert await asyncio.wait_for(queue.take(), 10) == "a"
