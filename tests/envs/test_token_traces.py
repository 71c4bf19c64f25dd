import numpy as np
from aiohttp import web
from aiohttp.test_utils import TestServer

import treadle as td
from tests.support.envs import Echo, request, runner_for
from tests.support.tokenizers import tiny_tokenizer
from treadle.clients.token_api import GENERATE_ROUTE, GenerateRequest, Generation
from treadle.core.codec import from_wire, to_wire


class Pinging(Echo):
    @td.tool
    def ping(self):
        return "pong"

    def respond(self):
        return "again"

    @td.stop
    def enough(self, trace):
        return trace.num_turns == 3


class WithOutsider(td.Env):
    class Config(td.EnvConfig):
        learner: td.AgentConfig
        outsider: td.AgentConfig = td.AgentConfig(model="m")

    async def run(self, task, agents):
        await agents.learner.run(task)
        await agents.outsider.run(task)


async def test_only_the_policy_records_tokens_and_its_branch_is_what_the_engine_saw(tmp_path):
    tokenizer = tiny_tokenizer()
    tokenizer.save_pretrained(tmp_path)
    texts = ['<tool_call>\n{"name": "ping", "arguments": {}}\n</tool_call>', "one", "two"]
    sampled = [tokenizer.encode(text + "<|im_end|>", add_special_tokens=False) for text in texts]
    prompts = []

    async def generate(http_request):
        ids, version = np.array(sampled[len(prompts)], np.int32), len(prompts) + 4
        prompts.append(from_wire(await http_request.read(), GenerateRequest).prompt_ids.tolist())
        logprobs = np.full(len(ids), -0.5, np.float32)
        reply = Generation(token_ids=ids, logprobs=logprobs, finish_reason="stop", versions=(version, version))
        return web.Response(body=to_wire(reply))

    app = web.Application()
    app.router.add_post(GENERATE_ROUTE, generate)
    async with TestServer(app) as engine, runner_for(Pinging, id=WithOutsider) as runner:
        client = {"base_url": str(engine.make_url(""))}
        [episode] = await runner.run(request(model=str(tmp_path), client=client, renderer={}, seq_len=2000))
    learner, outsider = episode.traces
    assert (episode.failure, episode.policy_versions) == (None, (4, 6))
    [branch] = learner.branches
    ids, mask = np.concatenate([node.token_ids for node in branch]), np.concatenate([node.mask for node in branch])
    assert ids.tolist() == prompts[-1] + sampled[-1]
    assert ids[mask].tolist() == [token for reply in sampled for token in reply]
    assert [message["content"] for message in learner.messages[2:]] == ["pong", "one", "again", "two"]
    assert not outsider.trainable
    assert all(node.token_ids is None for node in outsider.nodes)
