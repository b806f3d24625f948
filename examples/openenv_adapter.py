"""A server of OpenEnv: OPENENV_URL=http://127.0.0.1:8000 rlme train --env examples/openenv_adapter.py:OpenEnv

Its actions and observations are taken to have one text each, called `message`.
"""

import os

from openenv.core.generic_client import GenericEnvClient

import rlme


class OpenEnv(rlme.Environment):
    async def reset(self, row):
        self.client = GenericEnvClient(base_url=os.environ["OPENENV_URL"])
        self.total = 0.0
        return (await self.client.reset(seed=self.seed)).observation["message"]

    async def step(self, reply):
        outcome = await self.client.step({"message": reply})
        self.total += outcome.reward or 0.0
        return None if outcome.done else outcome.observation["message"]

    def reward(self):
        return self.total

    async def close(self):
        await self.client.close()
