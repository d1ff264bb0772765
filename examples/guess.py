"""Defines a minimal environment. Try `trimtab check-env examples/guess.py:Guess`."""

from trimtab import Environment, Observation, Step, Task


class Guess(Environment):
    instructions = "Find the hidden number. After each guess you hear 'higher' or 'lower'."

    def tasks(self) -> list[Task]:
        return [Task.of(top=top, secret=secret) for top in range(5, 40) for secret in range(top)]

    def reset(self, task: Task, seed: int) -> Observation:
        self.secret, self.low, self.high = task.data["secret"], 0, task.data["top"]
        return Observation("Guess.", goal=f"The number is from 0 to {self.high}.")

    def step(self, action: str) -> Step:
        if not (action.isdecimal() and len(action) < 9):
            return Step(Observation("That is no number."))
        guess = int(action)
        if guess == self.secret:
            return Step(Observation("Right."), reward=1.0, done=True, success=True)
        if guess < self.secret:
            self.low = max(self.low, guess + 1)
            return Step(Observation("Higher."))
        self.high = min(self.high, guess - 1)
        return Step(Observation("Lower."))

    def identify_state(self) -> object:  # Optional: "Higher." alone does not say what is known.
        return self.low, self.high

    def expert_action(self) -> str:  # Optional: it provides demonstrations for SFT.
        return str((self.low + self.high) // 2)
