"""An environment: rlme train --env examples/guess_the_number.py:GuessTheNumber"""

import random

import rlme


class GuessTheNumber(rlme.Environment):
    def reset(self, row):
        self.secret = random.Random(self.seed).randint(1, 9)
        self.is_found = False
        return "Guess my number, from 1 to 9. Reply with one number."

    def step(self, reply):
        guess = rlme.final_answer(reply) or ""
        if not guess.isdecimal():
            return "Reply with one number."
        self.is_found = int(guess) == self.secret
        if self.is_found:
            return None
        return "Higher." if int(guess) < self.secret else "Lower."

    def reward(self):
        return float(self.is_found)
