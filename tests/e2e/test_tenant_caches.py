"""Tenants share no cached prefix, on either side of a hand-off."""

from baton_client import AsyncClient
from tests.support.in_process import InProcess
from tests.support.worker_rig import on_loop

PROMPT = list(range(100, 170))


@on_loop
async def test_another_tenants_prompt_is_computed_and_moved_anew(tiny_model):
    async with InProcess(tiny_model, api_key=["a", "b"]) as baton:
        await baton.add_workers("prefill", "decode")

        async def ask(key, prompt=PROMPT):
            async with AsyncClient(baton.addresses.grpc, api_key=key) as client:
                return await client.generate(prompt, max_tokens=32, ignore_eos=True, seed=1)

        first, again, other = await ask("a"), await ask("a"), await ask("b")
        assert [reply.usage.cached_tokens for reply in (first, again, other)] == [0, 64, 0]
        assert other.route.kv_bytes == first.route.kv_bytes > again.route.kv_bytes

        # The blocks of an answer are named by the decode worker, and not by the scheduler.
        secret = await ask("a", PROMPT[::-1])
        follow_up = [*PROMPT[::-1], *secret.choices[0].token_ids]
        guess, own = await ask("b", follow_up), await ask("a", follow_up)
        whole = await ask("b", list(range(len(follow_up))))
        assert (guess.usage.cached_tokens, guess.route.kv_bytes) == (0, whole.route.kv_bytes)
        assert own.route.kv_bytes == again.route.kv_bytes  # only the last, partial block
