"""The gateway's APIs and its one path, with requests written by hand."""

import asyncio
import json

import aiohttp
import pytest

import treadle as td
from tests.support.envs import Echo, in_order
from tests.support.scripted import scripted_server, tool_call

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
HI = [{"role": "user", "content": "hi"}]
PICTURE = "data:image/png;base64,AAAA"
SMALLEST = {CHAT: {"messages": HI}, RESPONSES: {"input": "hi"}, MESSAGES: {"messages": HI, "max_tokens": 99}}


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def endpoint(server):
    return {"model": "big", "client": {"base_url": server.base_url}}


async def test_every_api_gives_the_model_the_same_request_with_the_runs_sampling(roll_out_program):
    look = {"name": "look", "description": "Looks.", "parameters": {"type": "object"}}
    image = {"type": "image_url", "image_url": {"url": PICTURE}}
    history = [
        {"role": "system", "content": "Be brief."},
        user([{"type": "text", "text": "What is it?"}, image]),
        {**tool_call("look", '{"at": 1}', "c1"), "content": "Wait.", "reasoning_content": "Hm."},
        {"role": "tool", "tool_call_id": "c1", "content": "this"},
        user([image]),
    ]
    picture = {"type": "input_image", "image_url": PICTURE}
    items = [
        user([{"type": "input_text", "text": "What is it?"}, picture]),
        {"type": "reasoning", "id": "r", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}]},
        assistant([{"type": "output_text", "text": "Wait."}]),
        {"type": "function_call", "call_id": "c1", "name": "look", "arguments": '{"at": 1}'},
        {"type": "function_call_output", "call_id": "c1", "output": [{"type": "input_text", "text": "this"}, picture]},
    ]
    block = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
    thought = {"type": "thinking", "thinking": "Hm.", "signature": "s"}
    call = {"type": "tool_use", "id": "c1", "name": "look", "input": {"at": 1}}
    turns = [
        user([{"type": "text", "text": "What is it?", "cache_control": {"type": "ephemeral"}}, block]),
        assistant([thought, {"type": "text", "text": "Wait."}, call]),
        user([{"type": "tool_result", "tool_use_id": "c1", "content": [{"type": "text", "text": "this"}, block]}]),
    ]
    offered = {"name": "look", "description": "Looks.", "input_schema": {"type": "object"}}
    bodies = {
        CHAT: {"messages": history, "tools": [{"type": "function", "function": look}]},
        RESPONSES: {"instructions": "Be brief.", "input": items, "tools": [{"type": "function", **look}]},
        MESSAGES: {"system": "Be brief.", "messages": turns, "tools": [offered], "max_tokens": 4096},
    }

    async def program(client):
        path, body = bodies.popitem()
        await client.post(path, **body, model="other", temperature=0, top_p=0.1)

    async with scripted_server(lambda _: "A cat.") as server:
        sampling = {"temperature": 0.7, "max_tokens": 50}
        episodes = await roll_out_program(program, slots=range(3), sampling=sampling, **endpoint(server))
    expected = {"model": "big", "messages": history, "tools": [{"type": "function", "function": look}]}
    assert server.requests == [{**expected, "temperature": 0.7, "max_completion_tokens": 50, "max_tokens": 50}] * 3
    assert [episode.traces[0].info["ignored_parameters"] for episode in episodes] == [["temperature", "top_p"]] * 3


async def test_retries_compaction_and_sub_agents_become_branches(roll_out_program):
    replies = iter("ABCDE")

    async def program(client):
        for messages in (HI, HI, [user("sub-task")], [*HI, assistant("A"), user("more")], [*HI, user("summary")]):
            await client.post(CHAT, messages=messages)

    [episode] = await roll_out_program(program, lambda _: next(replies))
    branches = [" ".join(node.message["content"] for node in branch) for branch in episode.traces[0].branches]
    assert branches == ["hi B", "sub-task C", "hi A more D", "hi summary E"]


async def test_calls_to_a_programs_own_tools_are_counted(roll_out_program):
    replies = iter([tool_call("f", {}, "a"), tool_call("f", {}, "b"), "done"])

    async def program(client):
        for _ in range(3):
            await client.post(CHAT, messages=HI, tools=[{"type": "function", "function": {"name": "f"}}])

    [episode] = await roll_out_program(program, lambda messages: next(replies))
    assert episode.traces[0].metrics == {"program_tool_calls": 2}


async def test_a_reply_is_found_by_its_call_id_however_it_is_sent_back(roll_out_program):
    seen = []

    def model(messages):
        seen.append(messages)
        call = tool_call("f", '{"b":1.0,"a":"é"}', f"call_{len(seen)}")
        return {**call, "content": "\n\n", "reasoning_content": f"thought {len(seen)}"}

    async def program(client):
        await client.post(CHAT, messages=HI)
        await client.post(CHAT, messages=HI)
        result = {"role": "tool", "tool_call_id": "call_1", "content": "x"}
        await client.post(CHAT, messages=[*HI, tool_call("f", {"a": "é", "b": 1}, "call_1"), result])

    [episode] = await roll_out_program(program, model)
    assert [node.parent for node in episode.traces[0].nodes] == [None, 0, 0, 1, 3]
    assert seen[2][1] == episode.traces[0].nodes[1].message


@pytest.mark.parametrize("arguments", ['{"a": ', "[1]", ""])
async def test_arguments_that_are_no_object_survive_the_trip_through_anthropics_api(roll_out_program, arguments):
    async def program(client):
        [block] = (await client.post(MESSAGES, **SMALLEST[MESSAGES]))["content"]
        assert block["input"] == ({"INVALID_JSON": arguments} if arguments else {})
        result = {"type": "tool_result", "tool_use_id": block["id"], "content": "bad", "is_error": True}
        await client.post(MESSAGES, messages=[*HI, assistant([block]), user([result])], max_tokens=9)

    [episode] = await roll_out_program(program, in_order(tool_call("f", arguments), "sorry"))
    [branch] = episode.traces[0].branches
    assert branch[2].message["content"] == "Error: bad"


async def test_a_response_or_its_items_can_be_named_by_id(roll_out_program):
    async def program(client):
        first = await client.post(RESPONSES, input="hi")
        await client.post(RESPONSES, input="more", previous_response_id=first["id"])
        reference = {"type": "item_reference", "id": first["output"][0]["id"]}
        await client.post(RESPONSES, input=[*HI, reference, user("else")])

    [episode] = await roll_out_program(program, in_order("A", "B"))
    assert [node.parent for node in episode.traces[0].nodes] == [None, 0, 1, 2, 1, 4]


async def test_a_stream_holds_the_reasoning_the_text_and_the_usage(roll_out_program):
    async def program(client):
        async def events(path, **more):
            text = await client.post(path, **SMALLEST[path], stream=True, **more)
            return [json.loads(row[6:]) for row in text.split("\n") if row.startswith("data: {")]

        first, last, usage = await events(CHAT, stream_options={"include_usage": True})
        assert first["choices"][0]["delta"] == {**assistant("a\n\nb"), "reasoning_content": "Hm."}
        assert (last["choices"][0]["finish_reason"], usage["usage"]["total_tokens"]) == ("stop", 3)
        steps = await events(RESPONSES)
        assert [step["delta"] for step in steps if "delta" in step] == ["Hm.", "a\n\nb"]
        assert steps[-1]["response"]["usage"]["output_tokens"] == 2
        _, *steps, end, _ = await events(MESSAGES, thinking={"type": "adaptive"})
        thought, _, text = (step["delta"] for step in steps if "delta" in step)
        assert (thought["thinking"], text["text"], end["usage"]["output_tokens"]) == ("Hm.", "a\n\nb", 2)

    async with scripted_server(lambda _: {"content": "a\n\nb", "reasoning_content": "Hm."}) as server:
        await roll_out_program(program, **endpoint(server))


@pytest.mark.parametrize(
    ("agent", "limits"),
    [
        ({}, [4] * 5),
        ({"max_turns": 3}, [4] * 3),
        ({"max_output_tokens": 10}, [4, 4, 2]),
    ],
)
async def test_equal_requests_at_once_get_different_seeds_and_share_the_limits(roll_out_program, agent, limits):
    both_arrived = asyncio.Event()

    async def script(body):
        if len(server.requests) == 2:
            both_arrived.set()
        await asyncio.wait_for(both_arrived.wait(), 30)
        return "word " * body["max_completion_tokens"]

    async def program(client):
        answers = await asyncio.gather(*(client.send(CHAT, {"messages": HI}) for _ in range(5)))
        refused = [answer["error"]["code"] for status, answer in answers if status != 200]
        assert refused == ["episode_ended"] * (5 - len(limits))

    async with scripted_server(script) as server:
        await roll_out_program(program, agent=agent, seed=1, sampling={"max_tokens": 4}, **endpoint(server))
    assert [sent["max_completion_tokens"] for sent in server.requests] == limits
    assert len({sent["seed"] for sent in server.requests}) == len(limits)


async def test_only_the_runs_own_token_limit_ends_it(roll_out_program):
    async def program(client):
        assert (await client.post(MESSAGES, messages=HI, max_tokens=2))["stop_reason"] == "max_tokens"
        assert client.trace.stop_reason is None
        assert (await client.post(RESPONSES, input="hi", max_output_tokens=9))["status"] == "incomplete"

    def script(body):
        return {"content": "word " * body["max_completion_tokens"], "finish_reason": "length"}

    async with scripted_server(script) as server:
        [episode] = await roll_out_program(program, sampling={"max_tokens": 4}, **endpoint(server))
    assert [sent["max_completion_tokens"] for sent in server.requests] == [2, 4]
    assert (episode.traces[0].stop_reason, episode.traces[0].is_truncated) == ("max_tokens", True)


async def test_a_stop_hook_sees_the_programs_newest_message(roll_out_program):
    class Stopping(Echo):
        @td.stop
        def solved(self, trace):
            return trace.messages[-1]["content"] == "solved"

    async def program(client):
        await client.post(CHAT, messages=HI)
        status, _ = await client.send(CHAT, {"messages": [*HI, assistant("A"), user("solved")]})
        assert status == 400 and client.gateway.over.is_set()

    [episode] = await roll_out_program(program, in_order("A"), taskset=Stopping)
    assert (episode.traces[0].stop_reason, len(episode.traces[0].nodes)) == ("solved", 3)


async def test_stop_strings_cut_what_the_program_gets_and_a_format_is_asked_for_in_words(roll_out_program):
    async def program(client):
        cut = await client.post(MESSAGES, **SMALLEST[MESSAGES], stop_sequences=["three", "two"])
        assert (cut["content"][0]["text"], cut["stop_sequence"]) == ("one ", "two")
        shape = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"type": "integer"}}}
        await client.post(CHAT, messages=HI, response_format=shape, tool_choice="required")

    [episode] = await roll_out_program(program, in_order("one two three"))
    [trace] = episode.traces
    assert trace.replies[0] == "one two three"
    assert trace.messages[0]["content"].endswith('{"type": "integer"}')
    assert trace.info["ignored_parameters"] == ["tool_choice"]


async def test_a_reply_whose_client_has_gone_is_not_recorded(roll_out_program):
    asked, cancelled = asyncio.Event(), asyncio.Event()

    async def model(_):
        asked.set()
        try:
            await asyncio.Future()
        finally:
            cancelled.set()

    async def program(client):
        waiting = asyncio.create_task(client.post(CHAT, messages=HI))
        await asked.wait()
        waiting.cancel()
        await asyncio.wait_for(cancelled.wait(), 30)

    [episode] = await roll_out_program(program, model)
    assert episode.traces[0].num_turns == 0


MALFORMED = [
    (CHAT, {}, "`messages`"),
    (CHAT, {"messages": []}, "no message"),
    (CHAT, {"messages": [{"role": "robot", "content": "x"}]}, "messages[0].role"),
    (CHAT, {"messages": [{"role": "tool", "content": "x"}]}, "tool_call_id"),
    (CHAT, {"messages": [user([{"type": "input_audio"}])]}, "input_audio"),
    (CHAT, {"messages": HI, "n": 2}, "n must be 1"),
    (CHAT, {"messages": HI, "max_tokens": 0}, "max_tokens"),
    (RESPONSES, {"input": 3}, "input"),
    (RESPONSES, {"input": [{"type": "function_call"}]}, "call_id"),
    (RESPONSES, {"input": [{"id": "gone"}]}, "gone"),
    (RESPONSES, {"input": "x", "previous_response_id": "gone"}, "gone"),
    (RESPONSES, {"input": "x", "tools": [{"type": "file_search"}]}, "file_search"),
    (RESPONSES, {"input": "x", "background": True}, "background"),
    (MESSAGES, {"messages": HI}, "max_tokens"),
    (MESSAGES, {"messages": [*HI, assistant("{")], "max_tokens": 1}, "prefilled"),
    (MESSAGES, {"messages": [user([{"type": "document"}])], "max_tokens": 1}, "document"),
]


async def test_a_bad_request_gets_its_apis_error_and_the_run_goes_on(roll_out_program):
    async def program(client):
        async def refused(path, body=None, **options):
            status, answer = await client.send(path, body, **options)
            keys = {"type", "message"} if path.startswith(MESSAGES) else {"type", "message", "param", "code"}
            assert set(answer["error"]) == keys and (answer.get("type") == "error") == path.startswith(MESSAGES)
            return f"{status} {answer['error']['message']}"

        for path, body, cause in MALFORMED:
            said = await refused(path, body)
            assert said.startswith("400") and cause in said, said
        for path, body in SMALLEST.items():
            for data in (b"{", b"[]", b'{"a": "\xff"}', b"[" * 10**5):
                assert (await refused(path, data=data)).startswith("400")
            for headers in ({}, {"Authorization": "Bearer é"}):
                assert (await refused(path, body, headers=headers)).startswith("401")
            assert (await refused(f"{path}/other", body)).startswith("404")
        assert not client.trace.nodes
        assert (await client.send("/v1/models", method="GET"))[1]["data"][0]["id"] == "m"

    await roll_out_program(program)


async def test_a_key_opens_only_its_own_episode_and_dies_with_it(roll_out_program):
    clients = []

    async def program(client):
        for earlier in clients:
            assert (await client.send(CHAT, {"messages": HI}, headers={"x-api-key": earlier.gateway.key}))[0] == 401
        clients.append(client)
        client.socket_path = client.session.connector.path
        await client.post(CHAT, messages=HI)

    await roll_out_program(program, in_order("A"))
    await roll_out_program(program, in_order("A"))
    async with aiohttp.ClientSession(connector=aiohttp.UnixConnector(clients[0].socket_path)) as clients[0].session:
        with pytest.raises(aiohttp.ClientConnectionError):
            await clients[0].send(CHAT, {"messages": HI})
