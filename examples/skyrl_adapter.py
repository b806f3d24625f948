"""An environment of skyrl-gym: rlme train --env examples/skyrl_adapter.py:Gsm8kInTurns --data gsm8k"""

import skyrl_gym

import rlme


class Gsm8kInTurns(rlme.Environment):
    labels = "required"  # it grades each turn itself

    def reset(self, row):
        extras = {"reward_spec": {"ground_truth": rlme.reference_answer(str(row["answer"]))}, "max_turns": 3}
        self.env = skyrl_gym.make("gsm8k_multi_turn", extras=extras)
        self.total = 0.0

    def step(self, reply):
        outcome = self.env.step(reply)
        self.total += outcome["reward"]
        return None if outcome["done"] else outcome["observations"][-1]["content"]

    def reward(self):
        return self.total

    def close(self):
        self.env.close()
