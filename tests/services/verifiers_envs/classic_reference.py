"""Prints what verifiers' own evaluation gives for each game: `classic_reference.py BASE_URL GAME...`."""

import asyncio
import json
import sys

import verifiers as vf


async def rewards(base_url, game):
    client = vf.ClientConfig(api_base_url=base_url, api_key_var="NO_SUCH_KEY")
    env = vf.load_environment("classic-games", game=game)
    results = await env.evaluate(client, "scripted", rollouts_per_example=2)
    return sorted((out["example_id"], out["reward"], sorted(out["metrics"].items())) for out in results["outputs"])


print(json.dumps({game: asyncio.run(rewards(sys.argv[1], game)) for game in sys.argv[2:]}))
