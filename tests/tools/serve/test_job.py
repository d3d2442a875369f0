"""How an answer's deltas reach the event loop."""

import asyncio
from unittest import mock

import pytest

pytest.importorskip("anyio")
pytest.importorskip("llguidance")

from diffusion_lfm.tools.serve.errors import ApiError
from diffusion_lfm.tools.serve.events import Delta
from diffusion_lfm.tools.serve.job import Job


def run(steps, answers):
    async def main():
        await asyncio.wait_for(steps(Job([None] * answers)), timeout=30)

    asyncio.run(main())


def test_only_an_awaited_delta_and_the_end_wake_the_loop():
    async def steps(job):
        loop = asyncio.get_running_loop()
        with mock.patch.object(loop, "call_soon_threadsafe", wraps=loop.call_soon_threadsafe) as wake:
            loop.call_soon(job.post, Delta(0, "a"))
            assert await job.next_deltas() == [Delta(0, "a")]
            for delta in (Delta(0, "b"), Delta(1, "x", finish="stop"), Delta(0, "c")):
                job.post(delta)
            await job.wait_for_end(0.001)
            assert await job.next_deltas() == [Delta(0, "bc"), Delta(1, "x", finish="stop")]
            assert (wake.call_count, job.unfinished) == (1, 1)
            loop.call_soon(job.post, Delta(0, "d", finish="length"))
            assert await job.all_deltas() == [Delta(0, "d", finish="length")]
            assert (wake.call_count, job.unfinished) == (2, 0)

    run(steps, answers=2)


def test_an_error_ends_the_wait_and_follows_the_text_before_it():
    async def steps(job):
        job.post(Delta(0, "a"))
        job.fail(ApiError("Broken."))
        await job.wait_for_end()
        assert await job.next_deltas() == [Delta(0, "a")]
        with pytest.raises(ApiError, match="Broken"):
            await job.all_deltas()

    run(steps, answers=1)


def test_a_job_without_answers_waits_for_nothing():
    async def steps(job):
        assert await job.all_deltas() == []

    run(steps, answers=0)
