"""`treadle convert`. The inputs are written for these tests, in the keys of prime-rl and verifiers."""

import sys
import tomllib
import warnings
from pathlib import Path

import pytest

import treadle as td
from treadle.cli.main import main
from treadle.system.errors import UsageError

SOURCE = """
[[orchestrator.train.source]]
env.taskset = { id = "sums", digits = 3 }
env.agent = { harness.id = "null", runtime.type = "subprocess" }
"""
NODES = """
[deployment]
type = "multi_node"
num_train_nodes = 4
gpus_per_node = 4
nodes_per_fsdp_group = 2
num_infer_replicas = 2
[slurm]
job_name = "mine"
time = "2:00:00"
"""


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs `treadle` in this process, and returns its output, or its error if it should fail."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(warnings, "formatwarning", warnings.formatwarning)

    def run(*arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["treadle", *arguments])
        with warnings.catch_warnings(action="ignore"), pytest.raises(SystemExit) as ending:
            main()
        printed = capsys.readouterr()
        assert ending.value.code == status, printed.err
        assert not (status and printed.out)
        return printed.err if status else printed.out

    return run


def save(*texts):
    for index, text in enumerate(texts):
        Path(f"{index}.toml").write_text(text)
    return [f"{index}.toml" for index in range(len(texts))]


@pytest.fixture
def convert(run):
    """Returns the config as a dry run resolves it, and the comments as one line."""

    def convert(*texts, flags=()):
        text = run("convert", *save(*texts), *flags)
        Path("ours.toml").write_text(text)
        command = text.partition("\n")[0].split()[-3]
        comments = " ".join(line.lstrip("# ") for line in text.splitlines() if line.startswith("#"))
        return tomllib.loads(run(command, "@", "ours.toml", "--dry-run")), comments

    return convert


def at(table, key):
    for part in key.split("."):
        table = table[int(part) if part.isdecimal() else part]
    return table


def assert_has(config, expected):
    assert {key: at(config, key) for key in expected} == expected


def test_what_is_left_unset_gets_prime_rls_default(convert):
    config, comments = convert(SOURCE)
    assert_has(
        config,
        {
            "model.name": "Qwen/Qwen3-0.6B",
            "max_steps": 1_000_000,
            "seq_len": 2048,
            "orchestrator.batch_size": 128,
            "orchestrator.group_size": 1,
            "orchestrator.max_off_policy_steps": 8,
            "orchestrator.max_inflight_episodes": 1024,
            "orchestrator.algo.divide_by_std": False,
            "orchestrator.filters.0.action": "drop",
            "orchestrator.filters.0.replace": False,
            "orchestrator.filters.0.in_denominator": False,
            "orchestrator.train.sampling.temperature": 1.0,
            "orchestrator.train.source.0.name": "sums",
            "orchestrator.train.source.0.shuffle": False,
            "orchestrator.train.source.0.env.timeout.episode": "None",
            "orchestrator.train.source.0.env.taskset.id": "verifiers",
            "orchestrator.train.source.0.env.taskset.name": "sums",
            "orchestrator.train.source.0.env.taskset.config": {"digits": 3},
            "orchestrator.train.source.0.env.taskset.env.agent.runtime": {"type": "subprocess"},
            "trainer.optim.lr": 1e-6,
            "trainer.optim.weight_decay": 0.01,
            "trainer.optim.max_norm": 1.0,
            "trainer.loss.type": "dppo",
            "trainer.loss.aggregation": "token",
            "trainer.loss.kl_tau": 1e-3,
            "deployment.num_train_gpus": 1,
            "deployment.num_infer_gpus": 1,
            "ckpt.interval": "None",
        },
    )
    assert "sums has groups of 1" in comments


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (
            "[trainer.loss]\ndppo_mask_low = 0.1\ndppo_mask_high = 0.3\nadv_tau = 2.0",
            {"trainer.loss.max_fall": 0.1, "trainer.loss.max_rise": 0.3, "trainer.loss.adv_tau": 2},
        ),
        ('trainer.loss.type = "ipo"', {"trainer.loss.eps": 0.1, "trainer.loss.kl_tau": 1e-3}),
        ("trainer.loss.eps = 0.2", {"trainer.loss.type": "ipo", "trainer.loss.eps": 0.2, "trainer.loss.kl_tau": 0}),
        ('trainer.loss = { type = "ppo", ratio_high = 1.28 }', {"trainer.loss.clip_high": 0.28}),
        (
            'trainer.optim = { type = "muon", betas1 = 0.8, max_norm = "None" }',
            {"trainer.optim.beta1": 0.8, "trainer.optim.nesterov": False, "trainer.optim.max_norm": "None"},
        ),
        ("trainer.model.full_offload = {}", {"trainer.optim.offload": True, "trainer.optim.max_norm": "None"}),
        (
            'trainer.scheduler.type = "linear"',
            {"trainer.scheduler.warmup_steps": 10, "trainer.scheduler.decay_steps": 10},
        ),
        ('trainer.scheduler = { type = "linear", decay_steps = 0 }', {"trainer.scheduler.type": "constant"}),
        (
            "trainer.model.lora = {}",
            {"trainer.model.lora.rank": 16, "trainer.model.lora.target_modules.6": "down_proj"},
        ),
        ('trainer.model = { compile = "None", ac = {} }', {"trainer.model.activation_checkpointing": True}),
        ("orchestrator.seq-len = 512\ntrainer.model.seq_len = 1024", {"seq_len": 512}),
        ("seq_len = 4096\ninference.vllm.max_model_len = 1024", {"seq_len": 1024}),
        ("orchestrator.algo.length_penalty = {}", {"orchestrator.algo.length_penalty.output_tokens": 0.25}),
        ('orchestrator.algo = { type = "echo", roles.user = {} }', {"orchestrator.algo.roles": {"user": 0.1}}),
        (
            'orchestrator.algo = { type = "sft", sampling.source = { name = "t", base_url = "http://localhost:1" } }',
            {
                "orchestrator.algo.teacher.model": "t",
                "orchestrator.algo.teacher.client.base_url": "http://localhost:1",
            },
        ),
        ("orchestrator.train.filter_zero_advantages = false", {"orchestrator.filters.0.action": "count"}),
        (
            "orchestrator.renderer.enable_thinking = false\n"
            "orchestrator.train.sampling.extra_body = { top_k = -1, chat_template_kwargs.style = 'terse' }",
            {"orchestrator.renderer.template_kwargs": {"enable_thinking": False, "style": "terse"}},
        ),
        (
            "orchestrator.train.sampling.max_completion_tokens = 9\n[[orchestrator.eval.source]]\nenv.taskset.id = 'a'",
            {
                "orchestrator.eval.sampling.max_completion_tokens": 2048,
                "orchestrator.eval.source.0.env.taskset.env": {"agent": {"runtime": {"type": "prime"}}},
            },
        ),
        (
            "[orchestrator.eval]\nnum_examples = 4\n"
            "source = [{ env.taskset.id = 'a' }, { env.taskset.id = 'b', num_examples = -1 }]",
            {"orchestrator.eval.num_examples": "None", "orchestrator.eval.source.0.num_examples": 4},
        ),
        (
            "run.name = 'first'\nmonitors.wandb = {}\nckpt = { interval = 5, keep_interval = 20 }",
            {"monitors.wandb.name": "first", "monitors.wandb.project": "prime-rl", "ckpt.export_interval": 20},
        ),
        (
            f"inference.vllm.tensor_parallel_size = 2\n{NODES}",
            {
                "deployment.type": "slurm",
                "deployment.num_train_gpus": 16,
                "deployment.num_infer_gpus": 8,
                "deployment.slurm.options": {"job-name": "mine"},
                "trainer.model.dp_replicate": 2,
                "inference.gpus_per_replica": 2,
            },
        ),
        (
            "inference.deployment = { type = 'disaggregated', num_prefill_replicas = 2, decode_nodes_per_replica = 2 }"
            + NODES,
            {"deployment.num_infer_gpus": 32, "inference.gpus_per_replica": 8, "inference.prefill_replicas": 2},
        ),
    ],
)
def test_a_setting_keeps_its_meaning(convert, theirs, ours):
    assert_has(convert(f"{theirs}\n{SOURCE}")[0], ours)


def test_loras_default_layers_are_refused_where_they_would_have_included_experts(convert, run):
    assert "mixture's experts" in convert(f"trainer.model.lora = {{}}\n{SOURCE}")[1]
    with_experts = f"trainer.model = {{ lora = {{}}, ep = 2 }}\n{SOURCE}"
    assert "lora.target_modules: is unset" in run("convert", *save(with_experts), status=2)


def test_a_gate_on_every_source_replaces_tied_groups_and_one_on_some_is_refused(convert, run):
    gated = f"{SOURCE}name = 'gated'\ncurriculum.gates.ties.type = 'advantage_range'\n"
    assert at(convert(gated)[0], "orchestrator.filters.0.replace") is True
    assert "give all or none this gate" in run("convert", *save(gated + SOURCE), status=2)


def test_what_is_dropped_is_a_comment_with_its_reason(convert):
    dropped = 'clean = true\ntrainer.model.ac."odd\\nseed = 7" = 1\ninference.router.policy = "round_robin"'
    config, comments = convert(f"{dropped}\n{SOURCE}")
    assert "clean: the run's directory is a flag" in comments
    assert "inference.router: Treadle's own router" in comments
    assert "trainer.model.ac.odd seed = 7: " in comments
    assert config["seed"] == 0


def test_all_that_would_change_learning_and_all_unknown_keys_are_errors_at_once(run):
    keys = {
        "trainer.model.lora.dropout": "0.1",
        "trainer.model.freeze_moe_router": "true",
        "trainer.optim.type": "'sign_sgd'",
        "trainer.loss.type": "'custom'",
        "tokenizer.chat_template": "'mine.jinja'",
        "orchestrator.train.sampling.extra_body.min_p": "0.1",
        "inference.vllm.model": "'another'",
        "orchestrator.max_steps": "3",
        "orchestrator.batch_sise": "3",
        "trainer.model.novelty": "{}",
    }
    text = "".join(f"{key} = {value}\n" for key, value in keys.items())
    error = run("convert", *save(f"max_steps = 2\n{text}{SOURCE}novelty = 1"), status=2)
    named = {line.split(":")[0].strip() for line in error.splitlines()[1:-1]}
    assert named == {*keys, "orchestrator.train.source.0.novelty"}


@pytest.mark.parametrize(
    ("text", "told"),
    [
        ("", "cannot tell which command"),
        ("[optim]\nlr = 1", "trainer alone"),
        ("model = 'm'\nmax_steps = 1\n[[env]]\nid = 'a'", "hosted training"),
        ("[orchestrator]", "nothing to train on"),
        ("orchestrator = 3", "orchestrator must be a table"),
        ("[orchestrator.train.source]\nname = 'a'", "each headed [[orchestrator.train.source]]"),
        (f"deployment = {{ type = 'multi_node', num_train_nodes = '2' }}{SOURCE}", "must be a whole number"),
        (f"trainer.optim.lr = -1{SOURCE}", "--trainer.optim.lr"),
    ],
)
def test_a_file_that_cannot_be_converted_gets_the_cause(run, text, told):
    assert told in run("convert", *save(text), status=2)


def test_older_spellings_and_a_file_for_each_process(convert):
    orchestrator = """
        rollouts_per_example = 4
        batch_size = 16
        oversampling_factor = 1.5
        model.name = "org/small"
        sampling.max_tokens = 64
        buffer = { online_difficulty_filtering = true, env_ratios = [3, 1] }
        [[env]]
        id = "org/classic@1.0"
        args = { level = 2 }
        num_workers = 2
        [[env]]
        taskset.id = "newer"
        harness = { id = "bash", runtime.type = "docker" }
    """
    trainer, inference = "model.name = 'org/small'\noptim.betas2 = 0.9", "parallel.tp = 2\nmodel.enforce_eager = true"
    config, _ = convert(orchestrator, trainer, inference, "inference_gpu_ids = [2, 3]\nwandb.project = 'old'")
    assert_has(
        config,
        {
            "model.name": "org/small",
            "orchestrator.group_size": 4,
            "orchestrator.max_inflight_episodes": 24,
            "orchestrator.filters.0.replace": True,
            "orchestrator.train.sampling.max_completion_tokens": 64,
            "orchestrator.train.source.0.ratio": 3,
            "orchestrator.train.source.0.shuffle": True,
            "orchestrator.train.source.0.legacy.id": "org/classic@1.0",
            "orchestrator.train.source.0.legacy.args": {"level": 2},
            "orchestrator.train.source.0.serve.pool.num_workers": 2,
            "orchestrator.train.source.1.env.taskset.env.agent": {
                "harness": {"id": "bash"},
                "runtime": {"type": "docker"},
            },
            "trainer.optim.beta2": 0.9,
            "inference.vllm": {"tensor-parallel-size": 2, "enforce-eager": True},
            "deployment.num_infer_gpus": 2,
            "monitors.wandb.project": "old",
        },
    )


def test_environments_are_found_by_their_packages_names(convert, tmp_path):
    package = tmp_path / "checkout/environments/folder"
    package.mkdir(parents=True)
    (package / "pyproject.toml").write_text("project.name = 'Sums'")
    flags = ("--environments", "checkout", "--python", sys.executable)
    config, _ = convert(SOURCE + SOURCE.replace("sums", "other"), flags=flags)
    found, other = (source["env"]["taskset"] for source in config["orchestrator"]["train"]["source"])
    assert (found["name"], found["python"]) == (str(package.resolve()), "None")
    assert (other["name"], other["python"]) == ("other", sys.executable)


def test_an_environment_that_is_in_none_of_the_folders(convert, tmp_path):
    (tmp_path / "checkout").mkdir()
    _, searched = convert(SOURCE, flags=("--environments", "checkout"))
    _, unsearched = convert(SOURCE)
    assert "No pyproject.toml under checkout has that name" in searched
    assert "No pyproject.toml" not in unsearched


def test_an_sft_config(convert):
    config, _ = convert("""
        model.lora.rank = 4
        optim.lr = 1e-4
        val.data = { name = "org/chats", subsets = ["a", "b"], splits = ["test", "test"] }
        [data]
        name = "org/chats"
        subsets = ["a", "b"]
        probabilities = [0.9, 0.1]
        loss_mask.tool = true
        batch_size = 4
        seq_len = 512
        seed = 3
    """)
    expected = {"data.path": "org/chats", "data.token_batch_size": 2048, "seq_len": 512, "seed": 3, "val.split": "test"}
    expected |= {"data.probabilities": [0.9, 0.1], "data.loss_mask.tool": True, "trainer.model.lora.rank": 4}
    assert_has(config, expected | {"trainer.optim.lr": 1e-4, "trainer.optim.weight_decay": 0.01})


def test_an_sft_config_keeps_its_evals_and_their_engine(convert):
    engine = "inference.vllm.tensor_parallel_size = 2\ndeployment.num_eval_gpus = 4"
    config, _ = convert(f"data.name = 'a'\n{engine}\n[eval]\ninterval = 5\n[[eval.source]]\nenv.taskset.id = 'sums'")
    expected = {"eval.interval": 5, "eval.source.0.env.taskset.name": "sums"}
    assert_has(config, expected | {"inference.gpus_per_replica": 2, "deployment.num_infer_gpus": 4})


def test_an_inference_config(convert):
    vllm = "model = 'org/m', data_parallel_size = 2, max_num_seqs = 9, enable_lora = true, max_lora_rank = 8"
    config, _ = convert(f"server.port = 8123\nvllm = {{ {vllm} }}")
    expected = {"model.name": "org/m", "lora_rank": 8, "inference.port": 8123, "inference.gpus_per_replica": 2}
    assert_has(config, expected | {"inference.vllm": {"data-parallel-size": 2, "max-num-seqs": 9}})


def test_a_v1_eval(convert):
    config, _ = convert("""
        model = "m"
        select.limit = 7
        client = { base_url = "http://localhost:1/v1", api_key_var = "MY_KEY", headers.X-Team = "a" }
        sampling = { max_tokens = 5, reasoning_effort = "low", extra_body.top_k = 3 }
        [env]
        id = "duel"
        taskset.id = "sums"
        judge = { model = "big", runtime.type = "docker" }
    """)
    assert_has(
        config,
        {
            "num_tasks": 7,
            "seed": "None",
            "client.headers": {"X-Team": "a"},
            "sampling.max_completion_tokens": 5,
            "sampling.top_k": 3,
            "sampling.extra_body": {"reasoning_effort": "low"},
            "env.taskset.env.id": "duel",
            "env.taskset.env.judge.client.type": "eval",
            "env.taskset.env.judge.client.base_url": "http://localhost:1/v1",
        },
    )


@pytest.mark.parametrize(
    ("text", "ours"),
    [
        (
            "temperature = 0.5\nnum_examples = 9\n[[eval]]\nenv_id = 'a'\n[[eval]]\nenv_id = 'b'\nnum_examples = -1",
            {"legacy.id": "b", "num_tasks": "None", "num_rollouts": 3, "sampling.temperature": 0.5},
        ),
        (
            "eval.group_size = 2\n[[eval.source]]\nenv.taskset.id = 'a'\n[[eval.source]]\nenv.taskset.id = 'b'",
            {"env.taskset.name": "b", "num_rollouts": 2, "client.base_url": "http://localhost:8000/v1"},
        ),
    ],
)
def test_one_of_several_evals_is_chosen_by_name(convert, run, text, ours):
    assert "--source NAME, from: a, b" in run("convert", *save(text), status=2)
    config, comments = convert(text, flags=("--source", "b"))
    assert_has(config, ours)
    assert "a is an eval of its own" in comments


@pytest.mark.parametrize(
    ("command", "text"),
    [
        ("rl", f"model.name = 'm'{SOURCE}"),
        ("rl", f"model.name = 'm'{SOURCE}".replace('"sums", digits = 3', '"reverse-text"')),
        ("rl", "model.name = 'm'\n[[orchestrator.train.env]]\nid = 'a'"),
        ("fit", f"model.name = 'm'\ntrainer.model.impl = 'custom'{SOURCE}"),
        ("sft", "model.name = 'm'\ndata.name = 'org/chats'"),
        ("inference", "vllm.model = 'm'"),
        ("eval", "model = 'm'\n[[eval]]\nenv_id = 'a'\n[[eval]]\nenv_id = 'b'"),
    ],
)
def test_another_command_answers_a_foreign_file_with_this_one(run, command, text):
    assert "treadle convert 0.toml" in run(command, "@", *save(text), "--dry-run", status=2)


def test_so_does_the_python_api(run):
    with pytest.raises(UsageError, match=r"treadle convert 0\.toml"):
        td.train(*save(f"model.name = 'm'{SOURCE}"))


@pytest.mark.parametrize(
    ("mistake", "flags"),
    [("orchestrator.batchsize = 1", ()), ("trainer.optim.lr = -1", ()), ("", ("--trainer.model.impl", "x"))],
)
def test_a_mistake_in_a_config_of_ours_is_not_blamed_on_prime_rl(run, mistake, flags):
    text = f"model.name = 'm'\n{mistake}\n[[orchestrator.train.source]]\nenv.taskset.id = 'reverse-text'"
    assert "convert" not in run("rl", "@", *save(text), *flags, "--dry-run", status=2)


def test_a_stored_config_that_resembles_prime_rls_still_opens(run):
    source = "--orchestrator.train.source.0.env"
    settings = {"taskset.id": "reverse-text", "agent.harness.id": "null", "agent.runtime.type": "subprocess"}
    stored = run("rl", "--model.name=m", *(f"{source}.{key}={value}" for key, value in settings.items()), "--dry-run")
    assert run("rl", "@", *save(stored), "--dry-run") == stored
