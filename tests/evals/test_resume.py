import asyncio
import json

import pytest

import treadle as td
from tests.support.eval_tasksets import Echo, Grouped, echo


class Model:
    """Echoes, but fails on the prompts in `failing`."""

    def __init__(self, failing=()):
        self.failing, self.asked = failing, []

    def __call__(self, messages):
        self.asked.append(prompt := echo(messages))
        if prompt in self.failing:
            raise ConnectionError("down")
        return prompt


def stored(run):
    return sorted((episode.task_idx, episode.slot) for episode in run.episodes)


def set_aside(run):
    return b"".join(path.read_bytes() for path in run.path.glob("set-aside/*/traces.jsonl"))


async def test_only_missing_and_failed_episodes_are_rerun_and_no_line_is_lost(tmp_path):
    await td.evaluate(Echo, Model(failing=["1"]), output_dir=tmp_path, num_rollouts=2, max_concurrent=1)
    lines = (tmp_path / "traces.jsonl").read_bytes().splitlines(keepends=True)
    (tmp_path / "traces.jsonl").write_bytes(b"".join(lines[:9]) + lines[9][:50])

    run = await td.evaluate(Echo, model := Model(), resume=tmp_path)
    assert model.asked == ["1", "1", "4", "5", "5"]
    assert stored(run) == [(task, slot) for task in range(6) for slot in range(2)]
    assert (run.summary["episodes"], run.summary["errors"], run.summary["tasks"], len(run.metrics)) == (12, 0, 6, 1)
    assert (tmp_path / "traces.jsonl").read_bytes().startswith(b"".join(lines[:2] + lines[4:9]))
    assert set_aside(run) == lines[2] + lines[3] + lines[9][:50]

    again = await td.evaluate(Echo, model := Model(), resume=tmp_path)
    assert (model.asked, again.summary) == ([], run.summary)


async def test_a_line_that_lacks_only_its_newline_is_kept(tmp_path):
    await td.evaluate(Echo, Model(), output_dir=tmp_path, num_tasks=2)
    (tmp_path / "traces.jsonl").write_bytes((tmp_path / "traces.jsonl").read_bytes().rstrip())
    run = await td.evaluate(Echo, model := Model(), resume=tmp_path, num_tasks=3)
    assert (model.asked, len(stored(run))) == (["2"], 3)


async def test_a_group_that_is_scored_together_is_rerun_whole(tmp_path):
    await td.evaluate(Grouped, Model(), output_dir=tmp_path, num_tasks=2, num_rollouts=3, max_concurrent=3)
    lines = (tmp_path / "traces.jsonl").read_bytes().splitlines(keepends=True)
    (tmp_path / "traces.jsonl").write_bytes(b"".join(lines[:5]))
    run = await td.evaluate(Grouped, model := Model(), resume=tmp_path)
    assert model.asked == ["1"] * 3
    assert [episode.traces[0].rewards["group_size"] for episode in run.episodes] == [3] * 6
    assert set_aside(run) == lines[3] + lines[4]


async def test_a_cancelled_run_leaves_a_summary_and_can_be_finished(tmp_path):
    stuck = asyncio.Event()

    async def model(messages):
        if echo(messages) == "3" and not stuck.is_set():
            stuck.set()
            await asyncio.Future()
        return echo(messages)

    running = asyncio.create_task(td.evaluate(Echo, model, output_dir=tmp_path, max_concurrent=1))
    await stuck.wait()
    with pytest.raises(td.UsageError, match="still going"):
        await td.evaluate(Echo, model, resume=tmp_path)
    running.cancel()
    with pytest.raises(asyncio.CancelledError):
        await running
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert (summary["episodes"], summary["planned"]) == (3, 6)
    assert len(stored(await td.evaluate(Echo, model, resume=tmp_path))) == 6


@pytest.mark.parametrize(
    ("change", "prompts", "message"),
    [
        ({"sampling.temperature": 0.5}, "a b c d e", r"--sampling\.temperature was None, and is now 0\.5"),
        ({"seed": 1}, "a b c d e", "--seed was 0"),
        ({"num_tasks": 2}, "a b c d e", "would not run"),
        ({}, "a X c d e", "task 1 has changed"),
        ({}, "a b c d", "task 4 has changed"),
    ],
)
async def test_changed_settings_or_tasks_are_refused_and_nothing_is_touched(tmp_path, change, prompts, message):
    path, folder = tmp_path / "prompts.txt", tmp_path / "run"
    path.write_text("a b c d e")
    await td.evaluate(
        Echo, Model(failing=["d"]), output_dir=folder, max_concurrent=1, **{"env.taskset.path": str(path)}
    )
    before = {file: file.read_bytes() for file in folder.glob("*.*")}
    path.write_text(prompts)
    with pytest.raises(td.UsageError, match=message):
        await td.evaluate(Echo, Model(), resume=folder, **change)
    assert {file: file.read_bytes() for file in folder.glob("*.*")} == before


async def test_a_run_can_grow_and_change_how_it_is_run(tmp_path):
    await td.evaluate(Echo, Model(), output_dir=tmp_path, num_tasks=2, shuffle=True)
    changes = {"num_tasks": 4, "num_rollouts": 2, "max_concurrent": 3, "env.timeout.episode": 99}
    run = await td.evaluate(Echo, model := Model(), resume=tmp_path, **changes)
    assert (len(model.asked), len(set(stored(run))), run.config["num_tasks"]) == (6, 8, 4)


async def test_a_run_from_before_a_key_existed_resumes_under_its_default_only(tmp_path):
    await td.evaluate(Echo, Model(), output_dir=tmp_path, num_tasks=2)
    config = tmp_path / "config.toml"
    before, key, after = config.read_text().partition("\nseed = 0\n")
    assert key
    config.write_text(f"{before}\n{after}")
    with pytest.raises(td.UsageError, match="--seed was 0, and is now 1"):
        await td.evaluate(Echo, Model(), resume=tmp_path, seed=1)
    assert len(stored(await td.evaluate(Echo, Model(), resume=tmp_path, num_tasks=3))) == 3
