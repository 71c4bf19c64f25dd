"""Real programs as agents, each in a process of its own."""

import json
import re
import sys
from pathlib import Path

import psutil
import pytest

import treadle as td
from tests.support.envs import Echo, in_order, request, roll_out_trace, runner_for
from tests.support.runtimes import needs_bubblewrap
from tests.support.scripted import error_response, scripted_server, tool_call
from treadle.core.messages import text_of
from treadle.core.model_errors import FatalModelError

PROGRAMS = Path(__file__).with_name("programs")
OFFLINE = {"OPENAI_AGENTS_DISABLE_TRACING": "1", "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
ASK = """
import json, os, sys, urllib.request

def ask(text):
    body = json.dumps({"messages": [{"role": "user", "content": text}]}).encode()
    headers = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
    sent = urllib.request.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body, headers)
    return json.load(urllib.request.urlopen(sent))["choices"][0]["message"]["content"]
"""


class Sums(td.Taskset):
    def load(self):
        return [td.Task(prompt="What is 1 + 2 + 4?", answer="7")]

    @td.tool
    def add(self, a: int, b: int) -> int:
        return a + b

    @td.reward
    def exact(self, task, trace):
        return float(trace.last_reply == task.answer)


def adder(messages):
    results = [int(text_of(message)) for message in messages if message["role"] == "tool"]
    if len(results) == 2:
        return str(results[-1])
    arguments = f'{{"b":4,  "a":{results[0]}}}' if results else '{"b":2,  "a":1}'
    return {**tool_call("add", arguments, f"call_{len(results)}"), "reasoning_content": "I should add."}


def running(*command, runtime="subprocess", env=OFFLINE, **agent):
    return {"harness": {"id": "program", "command": list(command), "env": env}, "runtime": {"type": runtime}, **agent}


def scripted(source, **agent):
    return running(sys.executable, "-S", "-c", ASK + source, **agent)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["openai_chat", "openai_responses", "anthropic_messages", "agents_sdk"])
async def test_an_unchanged_program_finishes_an_episode_with_tools(name):
    trace = await roll_out_trace(Sums, adder, agent=running(sys.executable, str(PROGRAMS / f"{name}.py")))
    assert (trace.error, trace.reward, trace.info["stdout"]) == (None, 1, "7\n")
    assert (trace.num_turns, len(trace.branches), trace.stop_reason) == (3, 1, "done")
    assert trace.metrics["tool_calls"] == (2 if name == "agents_sdk" else 0)


@pytest.mark.slow
async def test_mini_swe_agent_finishes_an_episode():
    class Writing(Echo):
        @td.reward
        async def written(self, runtime):
            return float(await runtime.get("note") == b"hi\n")

    commands = ["echo hi | tee note", "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"]
    model = in_order(*(tool_call("bash", {"command": command}, f"call_{at}") for at, command in enumerate(commands)))
    mini = 'mini --yolo --exit-immediately --model "openai/$TREADLE_MODEL" --task "$(cat)"'
    env = {**OFFLINE, "MSWEA_CONFIGURED": "true", "MSWEA_COST_TRACKING": "ignore_errors"}
    trace = await roll_out_trace(Writing, model, agent=running("sh", "-c", mini, env=env))
    assert (trace.error, trace.reward, trace.num_turns, len(trace.branches)) == (None, 1, 2, 1)
    assert "say 0" in trace.messages[1]["content"]
    assert json.loads(trace.messages[3]["content"])["output"] == "hi\n"


async def test_the_program_gets_the_prompt_and_a_key_of_its_own_and_no_real_one(monkeypatch):
    class Instructed(Echo):
        def load(self):
            return [td.Task(system_prompt="Be brief.", prompt="héllo")]

    for name in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "TREADLE_TOKEN"):
        monkeypatch.setenv(name, "real-secret")
    tell = "ask(json.dumps([sys.stdin.read(), dict(os.environ)]).encode().hex())"  # In hex, or keys would be redacted.
    agent = scripted(f"{tell}; print(os.environ['OPENAI_API_KEY'])")
    async with scripted_server(lambda _: "ok") as server, runner_for(Instructed, agent=agent) as runner:
        client = {"base_url": server.base_url, "api_key_var": "OPENAI_API_KEY"}
        episodes = await runner.run(request(slots=(0, 1), model="big", client=client))
    (stdin, first), (_, second) = (json.loads(bytes.fromhex(r["messages"][0]["content"])) for r in server.requests)
    assert (stdin, first["TREADLE_MODEL"]) == ("Be brief.\n\nhéllo", "big")
    assert first["OPENAI_API_KEY"] == first["ANTHROPIC_API_KEY"] != second["OPENAI_API_KEY"]
    assert "real-secret" not in str(first)
    assert server.headers[0]["Authorization"] == "Bearer real-secret"
    assert episodes[0].traces[0].info["stdout"] == "[key]\n"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("ask('x'); raise KeyError('oops')", "exited with status 1: Traceback.*KeyError: 'oops'"),
        ("os.kill(os.getpid(), 9)", "exited with status 137"),
        ("ask('x'); sys.exit(127)", "exited with status 127"),
        ("import signal; ask('x'); signal.signal(13, signal.SIG_DFL); os.kill(os.getpid(), 13)", "status 141"),
        ("print('bye')", "got no reply from OPENAI_BASE_URL or ANTHROPIC_BASE_URL: bye"),
    ],
)
async def test_a_program_that_crashes_or_ignores_its_model_fails_the_episode(source, message):
    trace = await roll_out_trace(Echo, agent=scripted(source))
    assert (trace.reward, trace.error.type) == (None, "ProgramError")
    assert re.search(message, trace.error.message, re.DOTALL)


@pytest.mark.parametrize(
    ("limit", "reason", "is_truncated"),
    [({"max_turns": 2}, "max_turns", False), ({"max_output_tokens": 2}, "max_output_tokens", True)],
)
async def test_a_limit_ends_a_program_that_would_retry_for_ever_and_it_is_scored(limit, reason, is_truncated):
    agent = scripted("while True:\n  try: ask(str(os.getpid()))\n  except OSError: pass", **limit)
    async with scripted_server(lambda _: "7") as server, runner_for(Sums, agent=agent) as runner:
        [episode] = await runner.run(request(model="big", client={"base_url": server.base_url}))
    [trace] = episode.traces
    assert (trace.reward, trace.num_turns, trace.stop_reason, trace.is_truncated) == (1, 2, reason, is_truncated)
    assert not psutil.pid_exists(int(trace.messages[0]["content"]))


@pytest.mark.parametrize("name", ["KILL", "TERM"])
async def test_a_program_that_the_models_command_kills_is_scored(name):
    trace = await roll_out_trace(Sums, lambda _: f"kill -{name} $PPID", agent=scripted("os.system(ask('x'))"))
    assert (trace.error, trace.reward, trace.stop_reason) == (None, 0, "program_killed")


async def test_a_program_that_runs_out_of_time_or_crashes_on_a_cut_reply_is_truncated_and_scored():
    trace = await roll_out_trace(Sums, agent=running("sleep", "600", max_seconds=0.2))
    assert (trace.reward, trace.stop_reason, trace.is_truncated) == (0, "max_seconds", True)
    async with (
        scripted_server(lambda _: {"content": "7", "finish_reason": "length"}) as server,
        runner_for(Sums, agent=scripted("ask('x'); sys.exit(3)")) as runner,
    ):
        [episode] = await runner.run(request(model="big", client={"base_url": server.base_url}))
    [trace] = episode.traces
    assert (trace.reward, trace.stop_reason, trace.is_truncated) == (1, "max_tokens", True)


async def test_a_failing_endpoint_is_never_scored_whatever_the_program_makes_of_it():
    statuses = [500, 401]
    async with (
        scripted_server(lambda _: error_response(statuses.pop(0), "no")) as server,
        runner_for(Sums, agent=scripted("try: ask('x')\nexcept OSError: pass")) as runner,
    ):
        asked = request(model="big", client={"base_url": server.base_url, "max_retries": 0})
        [episode] = await runner.run(asked)
        assert (episode.traces[0].reward, episode.failure.type) == (None, "ModelError")
        with pytest.raises(FatalModelError, match="401"):
            await runner.run(asked)


async def test_each_turn_of_the_users_runs_the_program_again_in_the_same_folder(tmp_path, monkeypatch):
    class Twice(Echo):
        def respond(self, trace):
            return "again" if trace.num_turns == 1 else None

    monkeypatch.chdir(tmp_path)
    Path("agent.py").write_text(ASK + "with open('log', 'a') as log: log.write(input() + ';')\nask(open('log').read())")
    trace = await roll_out_trace(Twice, agent=running("python", "agent.py"))
    assert (trace.error, trace.replies) == (None, ["0;", "0;again;"])
    assert [len(branch) for branch in trace.branches] == [2, 2]
    assert not Path("log").exists()


async def test_a_script_can_be_the_command_itself(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("agent").write_text(f"#!/usr/bin/env python3{ASK}ask(input())")
    trace = await roll_out_trace(Echo, agent=running("./agent"))
    assert (trace.error, trace.replies) == (None, ["0"])


@needs_bubblewrap
async def test_the_agents_sdk_is_told_to_upload_no_traces(tmp_path):
    code = ASK + "ask(os.environ['OPENAI_AGENTS_DISABLE_TRACING'])"
    harness = {"id": "program", "command": [sys.executable, "-c", code]}
    run = await td.evaluate(
        Sums, lambda messages: messages[-1]["content"], env={"agent": {"harness": harness}}, output_dir=tmp_path
    )
    assert [episode.traces[0].last_reply for episode in run.episodes] == ["1"]
