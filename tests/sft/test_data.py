import itertools
import json

import pyarrow
import pyarrow.parquet
import pytest

from tests.support.tokenizers import tiny_tokenizer
from treadle.clients.rendering.loading import load_renderer
from treadle.core.codec import to_json
from treadle.core.episode import Episode
from treadle.core.errors import UsageError
from treadle.core.trace import Failure, Trace

END = "<|im_end|>"
ADD = {"name": "add", "parameters": {"type": "object", "properties": {"a": {"type": "integer"}}}}


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


def call(arguments, name="add"):
    return assistant(None, tool_calls=[{"function": {"name": name, "arguments": arguments}}])


def pairs(count):
    return [{"prompt": f"question {i}", "completion": f"answer {i}"} for i in range(count)]


def taught(dataset, renderer):
    """Each unbroken run of tokens with loss, as text."""
    samples = [branch.sample for each in dataset.train for branch in dataset.branches(each)]
    runs = (itertools.groupby(zip(s.ce_weights, s.token_ids, strict=True), key=lambda pair: pair[0]) for s in samples)
    return [renderer.tokenizer.decode([token for _, token in run]) for each in runs for weight, run in each if weight]


def lines_of(batch):
    return [int(branch.where.rpartition(" ")[2]) for branch in batch.branches]


def test_loss_is_on_the_assistants_tokens_and_end_token_alone(dataset_of, renderer):
    result = {"role": "tool", "content": "3" * 50}
    messages = [{"role": "system", "content": "Be brief."}, user("1 + 2?"), call({"a": 1}), result, assistant("3")]
    dataset = dataset_of([{"messages": [*messages, user("thanks")], "tools": [ADD]}], batch_size=1)
    written = '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>'
    assert taught(dataset, renderer) == [written + END, "3" + END]
    [(_, sample)] = dataset.batch_at(0).branches
    whole = renderer.render(messages, [{"type": "function", "function": ADD}])
    assert sample.token_ids.tolist() == whole[:-1].tolist()  # All but the newline after the last end token.
    assert not sample.rl_weights.any()


def test_a_prompts_own_replies_and_those_of_weight_zero_carry_no_loss(dataset_of, renderer):
    rows = [
        {"prompt": [user("a"), assistant("example"), user("b")], "completion": [assistant("one")]},
        {"messages": [user("a"), assistant("wrong", weight=0), user("again"), assistant("two", weight=1)]},
        {"system": "Be brief.", "Prompt": "a", "Completion": 3},
    ]
    dataset = dataset_of(rows)
    assert taught(dataset, renderer) == ["one" + END, "two" + END, "3" + END]
    assert dataset.train[2].trace.messages[0] == {"role": "system", "content": "Be brief."}


def test_each_reply_is_taught_once_when_the_template_drops_earlier_reasoning(dataset_of, tmp_path):
    template = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{% if m.reasoning_content and loop.last %}<think>{{ m.reasoning_content }}</think>{% endif %}"
        "{{ m.content }}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    tiny_tokenizer(template).save_pretrained(tmp_path / "thinker")
    thinker = load_renderer(str(tmp_path / "thinker"))
    messages = [user("a"), assistant("b", reasoning_content="hm"), user("c"), assistant("d", reasoning="so")]
    dataset = dataset_of([{"messages": messages}], renderer=thinker)
    assert taught(dataset, thinker) == ["<think>hm</think>b" + END, "<think>so</think>d" + END]
    assert len(dataset.check()) == 1
    assert "no place for the reasoning of 2 replies" in dataset_of([{"messages": messages}]).check()[-1]


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        ('{"messages": [}', "not valid JSON"),
        ({"text": "hello"}, "its columns are text"),
        ({"prompt": "a", "completion": ""}, "both 'prompt' and 'completion'"),
        ({"prompt": "a", "completion": 1.5}, "completion must be text or messages"),
        ({"messages": "hello"}, "messages must be a list"),
        ({"messages": [user("a")]}, "no assistant message"),
        ({"messages": [assistant("a")]}, "message 1 .* replies to nothing"),
        ({"messages": [{"from": "human", "value": "a"}]}, "message 1 needs a role"),
        ({"messages": [{"role": "user", "text": "a"}, assistant("b")]}, "message 1 needs content"),
        ({"messages": [user(["a"]), assistant("b")]}, "message 1 needs content"),
        ({"messages": [user([{"type": "audio"}]), assistant("b")]}, "audio"),
        ({"messages": [user("a"), assistant(" ")]}, "message 2 .* is empty"),
        ({"messages": [user("a"), assistant("b", weight=0.5)]}, "message 2 has weight 0.5"),
        ({"messages": [user("a"), call('{"a": ')]}, "message 2 calls add with arguments that are not"),
        ({"messages": [user("a"), assistant("", tool_calls=[{"name": "add"}])]}, "message 2 has a tool call"),
        ({"messages": [user("a"), assistant("b")], "tools": ["add"]}, "a tool is"),
    ],
)
def test_a_bad_row_is_reported_with_its_line(dataset_of, row, problem):
    with pytest.raises(UsageError, match=rf"chats\.jsonl, line 3: .*{problem}"):
        dataset_of([*pairs(1), "", row]).check()


def test_overlong_conversations_are_counted_and_left_out_whole(dataset_of):
    rows = [*pairs(2), {"prompt": "a", "completion": "z" * 100}]
    longest = len(dataset_of(rows, shuffle=False).batch_at(0).branches[2].sample.token_ids)
    assert len(dataset_of(rows, seq_len=longest).check()) == 1
    dataset = dataset_of(rows, seq_len=longest - 1, batch_size=4, shuffle=False)
    assert "1 of 3 training conversations" in dataset.check()[1]
    assert dataset.check()[1].endswith(f"line 3, has {longest}")
    batch = dataset.batch_at(0)
    assert (lines_of(batch), batch.overlong, batch.end) == ([1, 2, 1, 2], 1, 5)
    for attempt in (lambda each: each.check(), lambda each: each.batch_at(0)):
        with pytest.raises(UsageError, match="--seq-len: every training conversation"):
            attempt(dataset_of(rows, seq_len=5))


def test_each_epoch_takes_every_conversation_once_in_an_order_from_the_seed(dataset_of):
    def order(position=0, size=20, seed=0):
        return lines_of(dataset_of(pairs(10), batch_size=size, seed=seed).batch_at(position))

    both = order()
    assert sorted(both[:10]) == sorted(both[10:]) == list(range(1, 11))
    assert both[:10] != both[10:] and order(seed=1) != both
    assert order(position=7, size=6) == both[7:13]


def test_held_out_prompts_are_never_trained_on(dataset_of, write_rows):
    dataset = dataset_of(pairs(6) * 2, val={"size": 3})
    train, val = ({each.trace.messages[0]["content"] for each in part} for part in (dataset.train, dataset.val))
    assert (len(dataset.train), len(dataset.val), train & val) == (8, 4, set())
    with pytest.raises(UsageError, match="leaves nothing to train on"):
        dataset_of(pairs(3), val={"size": 3})
    apart = dataset_of(pairs(6), val={"path": str(write_rows(pairs(5), "val.jsonl")), "size": 2})
    assert (len(apart.train), ["val.jsonl" in each.where for each in apart.val]) == (6, [True, True])


def test_traces_are_filtered_by_reward_and_what_is_left_out_is_counted(dataset_of, renderer, write_rows, tmp_path):
    def episode(reply, reward, finish_reason="stop", **fields):
        trace = Trace.from_messages([user("a"), assistant(reply)])
        trace.add_reward("score", reward)
        trace.nodes[-1].finish_reason = finish_reason
        return to_json(Episode(env="e", task_idx=0, traces=[trace], **fields)).decode()

    rows = [episode("good", 1), episode("bad", 0.4), episode("cut", 0.5, "length"), episode("held", 1, split="eval")]
    write_rows([*rows, episode("failed", 1, error=Failure("Timeout", ""))], "traces.jsonl")
    dataset = dataset_of(tmp_path, min_reward=0.5)
    assert taught(dataset, renderer) == ["good" + END, "cut"]
    assert dataset.check()[0].endswith(
        "left out 1 with a reward below 0.5, 1 from a training run's held-out evals, 1 that failed"
    )
    with pytest.raises(UsageError, match="no traces to learn from: 3 with a reward below 2"):
        dataset_of(tmp_path, min_reward=2)
    with pytest.raises(UsageError, match="line 1 is not one"):
        dataset_of(pairs(1), min_reward=1)


def test_parquet_does_not_lend_one_call_the_arguments_of_another(dataset_of, renderer, tmp_path):
    rows = [{"messages": [user("a"), call({"a": 1})]}, {"messages": [user("b"), call({"city": "Oslo"}, "weather")]}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "chats.parquet")
    assert taught(dataset_of(tmp_path / "chats.parquet"), renderer) == taught(dataset_of(rows), renderer)


def test_a_spreadsheet_with_its_own_column_names(dataset_of, renderer, tmp_path):
    (tmp_path / "chats.csv").write_text("Question;Answer\nWhat is 1,5 + 1?;2,5\n", encoding="utf-8-sig")
    dataset = dataset_of(tmp_path / "chats.csv", prompt_column="question", completion_column="answer")
    assert taught(dataset, renderer) == ["2,5" + END]


def test_a_dataset_with_a_validation_split(dataset_of, tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    (tmp_path / "set").mkdir()
    for split, count in (("train", 3), ("test", 2)):
        (tmp_path / "set" / f"{split}.jsonl").write_text("\n".join(map(json.dumps, pairs(count))))
    dataset = dataset_of(tmp_path / "set", val={"split": "test"})
    assert (len(dataset.train), len(dataset.val)) == (3, 2)


def test_a_missing_file_is_not_looked_for_on_the_hub(dataset_of):
    with pytest.raises(UsageError, match="there is no file data/chats"):
        dataset_of("data/chats.jsonl")
