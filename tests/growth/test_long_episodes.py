"""A long episode's work, counted in messages rendered and characters encoded."""

import random
from collections import Counter

import pytest

from tests.support.long_episodes import CALL, SENTENCE, THOUGHT, long_episodes
from tests.support.scripted import tool_call
from tests.support.tokenizers import CHATML, THINKING, tiny_tokenizer
from treadle.clients import history
from treadle.clients.config import RendererConfig
from treadle.clients.rendering.layout import lay_out
from treadle.clients.rendering.queries import query_test
from treadle.clients.rendering.renderer import Renderer
from treadle.clients.rendering.template import ChatTemplate
from treadle.clients.rendering.tokenizer import Tokenizer, TokenizerSpec
from treadle.clients.rendering.traces import tokenize_trace
from treadle.core.codec import to_json
from treadle.core.task import Task
from treadle.core.trace import Trace

# Searches backwards, and passes over a user's message that starts with "!".
BACKWARDS = (
    "{% set seen = namespace(looking=true, user=messages | length - 1) %}"
    "{% for m in messages[::-1] %}{% set at = messages | length - 1 - loop.index0 %}"
    "{% if seen.looking and m.role == 'user' and not m.content.startswith('!') %}"
    "{% set seen.looking = false %}{% set seen.user = at %}{% endif %}{% endfor %}"
) + THINKING.partition("{% endfor %}")[2]


@pytest.fixture
def work(monkeypatch):
    counts = Counter()

    def count(owner, method, name, size):
        original = getattr(owner, method)
        monkeypatch.setattr(owner, method, lambda *args: counts.update({name: size(*args)}) or original(*args))

    count(ChatTemplate, "text", "rendered", lambda _, messages, *rest: len(messages))
    count(Tokenizer, "encode_pieces", "encoded", lambda _, text, starts: len(text) - starts[0])
    count(history, "_canonical_json", "parsed", lambda _: 1)
    return counts


@pytest.mark.parametrize(
    ("template", "reply", "gateway"),
    [
        pytest.param(CHATML, SENTENCE, False, id="chat"),
        pytest.param(CHATML, CALL, True, id="gateway"),
        pytest.param(BACKWARDS, THOUGHT + CALL, False, id="reasoning that is kept"),
        pytest.param(THINKING, THOUGHT + "A", True, id="reasoning that is dropped"),
    ],
)
async def test_a_turn_costs_no_more_in_a_long_episode(tmp_path, work, template, reply, gateway):
    async with long_episodes(tmp_path, template, reply, gateway=gateway) as play:
        await play(1)
        totals = []
        for turns in (20, 200):
            work.clear()
            await play(turns)
            totals.append(work.copy())
    short, long = totals
    assert short["rendered"] and short["encoded"]
    # The first few turns are cheaper than the rest, hence not 10.
    assert all(long[name] <= 12 * short[name] for name in long), totals


def renderer_for(template):
    return Renderer("tiny", TokenizerSpec.of(tiny_tokenizer(template)), RendererConfig())


def random_conversation(rng, length):
    thinks, calls = rng.choice([0.1, 0.5, 1]), rng.choice([0.5, 0.9])
    messages = [{"role": "user", "content": "!"}]
    while len(messages) < length:
        number, is_call = len(messages), rng.random() < calls
        reply = tool_call("look", {}, f"call_{number}") if is_call else {"role": "assistant", "content": f"a{number}"}
        messages.append(reply | ({"reasoning_content": f"r{number}"} if rng.random() < thinks else {}))
        if is_call:
            messages += [{"role": "tool", "tool_call_id": f"call_{number}", "content": "t"}] * rng.choice([1, 2])
        else:
            messages.append({"role": "user", "content": rng.choice(["q", "q", "!"])})
    return messages


@pytest.mark.parametrize("template", [CHATML, THINKING, BACKWARDS], ids=["local", "forwards", "backwards"])
def test_excerpts_give_the_tokens_and_forks_of_the_whole_conversation(work, template):
    renderer, whole = renderer_for(template), renderer_for(template)
    whole.template.is_local, whole.template.last_query = False, lambda _: None
    rendered = Counter()
    for seed in range(6):
        messages, results = random_conversation(random.Random(seed), 40), []
        for each in (renderer, whole):
            work.clear()
            at_once = lay_out(each, Trace(task=Task()), messages, None)
            results.append(to_json([at_once.added, tokenize_trace(each, Trace.from_messages(messages)).nodes]))
            rendered[each] += work["rendered"]
        assert results[0] == results[1]
    assert rendered[renderer] < rendered[whole]


def test_a_long_chat_gets_its_tokens_without_being_rendered_for_each_reply(work):
    renderer, rendered = renderer_for(CHATML), []
    for turns in (20, 200):
        work.clear()
        messages = [{"role": role, "content": "cat"} for _ in range(turns) for role in ("user", "assistant")]
        tokenize_trace(renderer, Trace.from_messages(messages))
        rendered.append(work["rendered"])
    assert 0 < rendered[1] <= 12 * rendered[0]


@pytest.mark.parametrize(
    ("template", "old", "new"),
    [
        (THINKING, "loop.index0 > seen.user", "loop.index0 > seen.user - 8"),
        (THINKING, "loop.index0 > seen.user", "loop.index > seen.user"),
        (THINKING, "{{ m.content }}", "{{ m.content }}{{ seen.user }}"),
        (THINKING, "{{ m.content }}", "{{ m.content }}{{ loop.index }}"),
        (THINKING, "c.function | tojson", "(loop.index0 > seen.user) | string"),
        (THINKING, "m.role == 'user'", "m.role == 'tool'"),
        (THINKING, "m.role == 'user'", "m.role == 'user' and loop.index0 < 50"),
        (THINKING, "m.role == 'user'", "m.role == 'user' and not seen.user"),
        (THINKING, "{% if tools %}", "{% set messages = messages[1:] %}{% if tools %}"),
        (BACKWARDS, "looking=true", "looking=false"),
        (BACKWARDS, "{% set seen.looking = false %}", ""),
        (BACKWARDS, "- 1 - loop.index0", "- 9 - loop.index0"),
        (BACKWARDS, "{{ m.content }}", "{{ m.content }}{{ seen.looking }}"),
    ],
    ids=lambda text: text if len(text) < 60 else "",
)
def test_a_template_that_does_more_than_find_the_last_query_is_rendered_whole(template, old, new):
    assert query_test(template)({"role": "user", "content": "q"})
    assert query_test(template.replace(old, new)) is None
