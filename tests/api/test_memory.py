"""The budgets that requests wait on, and the sharing of values between processes."""

import asyncio

import msgspec

from paceline.distributed.wire import Forward
from paceline.messages import EngineRequest, GrammarSpec, SamplingSpec
from paceline.replicas import wire
from paceline.requests.memory import MemoryBudget
from paceline.worker.protocol import NewRow, StepPlan


def test_reservations_are_granted_in_order_and_cancelled_ones_hold_nothing():
    async def scenario():
        budget = MemoryBudget(4000)
        release = await budget.reserve(2000)
        blocked, behind, last = (asyncio.create_task(budget.reserve(n)) for n in (2000, 500, 3000))
        await asyncio.sleep(0)
        (await budget.reserve(10))()  # a small one does not queue
        assert not (blocked.done() or behind.done())
        blocked.cancel()
        (await behind)()
        release()
        last.cancel()  # after its turn has come, and before it has run
        await asyncio.wait([last])
        await budget.reserve(budget.largest)

    asyncio.run(asyncio.wait_for(scenario(), 60))


def crossed(message):
    packed = msgspec.msgpack.encode(message)
    return msgspec.msgpack.decode(packed, type=type(message)), len(packed)


def test_what_sequences_share_crosses_to_another_process_once():
    def request(index, prompt, extra_args, grammar):
        spec = SamplingSpec(seed=index, max_tokens=1, extra_args=extra_args)
        return EngineRequest(
            request_id=str(index), prompt_token_ids=prompt, sampling=spec, grammar=grammar
        )

    shared = list(range(1000)), {"x": "x" * 10_000}, GrammarSpec("regex", "a" * 10_000)
    sent = [request(index, *shared) for index in range(50)]
    sent[30] = request(30, [1], None, None)
    add, size = crossed(wire.Add.of(sent))
    got = add.sequences()
    assert got == sent and size < 60_000
    assert got[49].sampling.extra_args is got[31].sampling.extra_args

    rows = [NewRow(i, [1], 1, 0, sequence.sampling) for i, sequence in enumerate(sent)]
    plan = StepPlan(new_rows=rows)
    forward, size = crossed(Forward.of(plan, []))
    assert forward.plan() == plan and size < 30_000
