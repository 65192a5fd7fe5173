"""Two real models and two tenants on one scheduler, set up as the manual says."""

import json
import signal

import pytest
from openai import AuthenticationError, OpenAI

from baton_client import Client
from tests.support.cluster import Cluster, Process, run_baton, wait_for
from tests.support.configs import ConfigFile

SMALL, LARGE = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
WORKER = ("--device", "cpu", "--kv-cache-tokens", 2048, "--threads", 1)


@pytest.mark.interop  # it downloads and loads a second model
def test_a_second_model_is_added_while_baton_up_runs(tmp_path):
    config = ConfigFile(tmp_path, tenants={"a": {}})
    flags = ("--placement", "colocate", "--prefill", 0, "--config", config.path, *WORKER)
    with Cluster(SMALL, *flags, env={"BATON_API_KEY": "one-secret two-secret"}) as baton:
        at = ("--scheduler-address", baton.address)

        def pools():
            shown = run_baton("status", "--json", "--api-key", "a-secret", *at).stdout
            return [(pool["model"], pool["name"], pool["state"]) for pool in json.loads(shown)["pools"]]

        large = {"model": LARGE, "pools": {"own": {}}, "rules": [{"tenants": ["a"], "pools": {"own": 1}}]}
        baton.up.process.send_signal(signal.SIGHUP)
        baton.up.wait_for_output("config reloaded")
        config.write(tenants={"a": {}}, models={"large": large})
        baton.up.wait_for_output(r'"models": ?\[.*"large"')
        with Process("decode", "--model", LARGE, "--pool", "own", *at, *WORKER):
            wait_for(lambda: ("large", "own", "serving") in pools(), "the second model's worker has not joined")
            with Client(baton.address, api_key="a-secret") as client:
                replies = [
                    client.generate(QUESTION, model=name, temperature=0, logprobs=0) for name in (SMALL, "large")
                ]
                assert all("Paris" in reply.text for reply in replies)
                assert [(reply.route.pool, reply.route.tenant) for reply in replies] == [("default", "a"), ("own", "a")]
                assert replies[0].choices[0].logprobs != replies[1].choices[0].logprobs
                shaped = client.generate(QUESTION, model="large", choice=["Lyon", "Paris"], temperature=0)
                assert shaped.text == "Paris"

        def cached_tokens(key):
            with OpenAI(base_url=f"{baton.url}/v1", api_key=key, max_retries=0) as openai:
                reply = openai.chat.completions.create(model=SMALL, messages=QUESTION, max_tokens=2)
            return reply.usage.prompt_tokens_details.cached_tokens

        assert [cached_tokens(f"{key}-secret") for key in ("a", "one", "one", "two")] == [32, 0, 32, 0]
        with pytest.raises(AuthenticationError):
            cached_tokens("no-secret")
        assert run_baton("generate", "Hi", "--max-tokens", 2, "--api-key", "two-secret", *at).returncode == 0
        assert "--api-key" in run_baton("generate", "Hi", *at).stderr
        assert run_baton("health", baton.address).returncode == 0
        assert "-secret" not in baton.up.output()
