import json
import random

import pytest

from treadle.envs.gateway.anthropic_messages import AnthropicMessages
from treadle.envs.gateway.bodies import BodyDecoder
from treadle.envs.gateway.chat_completions import ChatCompletions
from treadle.system.http_server import BadRequest
from treadle.system.limits import MAX_NESTING

ITEMS = [{}, {"a": 1}, {"a": 1.0}, {"a": True}, {"a": 12}, {"a": "},{"}, {"a": [{"é": "\\"}]}, 1, 12, "{", [{}], None]
LAYOUTS = [{}, {"indent": 1}, {"separators": (",", ":")}, {"separators": (" ,\r\n\t", " : "), "ensure_ascii": False}]


def decode(decoder, **body):
    return decoder.decode(json.dumps(body).encode())


def turn(at, **more):
    return {"role": "assistant" if at % 2 else "user", "content": f"turn {at}", **more}


@pytest.mark.parametrize("seed", range(20))
def test_a_body_is_decoded_as_if_none_had_come_before(seed):
    rng, decoder, turns, layout = random.Random(seed), BodyDecoder(), [], {}
    for _ in range(300):
        items = ITEMS if rng.random() < 0.1 else ITEMS[:7]
        if rng.random() < 0.3:
            turns = turns[: rng.randint(0, len(turns))]
        turns = turns + rng.choices(items, k=rng.randint(0, 3))
        if turns and rng.random() < 0.2:
            turns[rng.randrange(len(turns))] = rng.choice(items)
        layout = rng.choice(LAYOUTS) if rng.random() < 0.1 else layout
        body = {"other": rng.choice(ITEMS), "messages": turns if rng.random() < 0.95 else rng.choice(ITEMS)}

        assert repr(decoder.decode(json.dumps(body, **layout).encode())) == repr(body)


@pytest.mark.parametrize("ending", [b",]}", b"{}]}", b",,{}]}", b"]", b',{"a": "\xff"}]}', b"]}]"])
def test_a_broken_body_is_refused_though_it_starts_as_the_last_did(ending):
    decoder, start = BodyDecoder(), b'{"messages": [{"a": 1}'
    decoder.decode(start + b"]}")

    with pytest.raises(ValueError):
        decoder.decode(start + ending)
    assert decoder.decode(start + b', {"a": 2}]}') == {"messages": [{"a": 1}, {"a": 2}]}


def test_the_limit_on_nesting_holds_for_an_added_turn():
    decoder, deepest = BodyDecoder(), {}
    for _ in range(MAX_NESTING - 3):
        deepest = {"a": deepest}
    assert decode(decoder, messages=[deepest]) == {"messages": [deepest]}

    with pytest.raises(ValueError, match="nested more deeply"):
        decode(decoder, messages=[deepest, {"a": deepest}])


@pytest.mark.parametrize("api", [ChatCompletions, AnthropicMessages])
def test_old_turns_are_not_read_again_though_a_cache_marker_moves(api):
    decoder, adapter, tools = BodyDecoder(), api(), [{"name": "t", "input_schema": {}, "function": {"name": "t"}}]

    def ask(count):
        turns = [*map(turn, range(count - 1)), turn(count - 1, cache_control={"type": "ephemeral"})]
        body = decode(decoder, messages=turns, tools=tools, max_tokens=count)
        return body["tools"], adapter.read(body).messages

    (first_tools, first), (second_tools, second) = ask(21), ask(23)

    assert second == [turn(at) for at in range(23)]
    assert sum(old is new for old, new in zip(first, second, strict=False)) == 20
    assert first_tools is second_tools


@pytest.mark.parametrize("api", [ChatCompletions, AnthropicMessages])
def test_a_bad_turn_is_named_by_its_place_and_refused_each_time(api):
    decoder, adapter, turns = BodyDecoder(), api(), [turn(0), turn(1), turn(2)]
    adapter.read(decode(decoder, messages=turns[:1], max_tokens=1))

    for _ in range(2):
        with pytest.raises(BadRequest, match=r"`\$.messages\[2\].content`"):
            adapter.read(decode(decoder, messages=[*turns[:2], turn(2, content=3)], max_tokens=1))
    assert adapter.read(decode(decoder, messages=turns, max_tokens=1)).messages == turns
