"""Serves a counter with the real OpenEnv library, from the venv that `make extras` builds."""

import sys

import uvicorn
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app


class Add(Action):
    amount: int


class Total(Observation):
    total: int


class Counter(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def reset(self, seed=None, target=10, **_):
        self.total, self.target = seed, target
        return Total(total=self.total)

    def step(self, action, **_):
        if action.amount == 13:
            raise RuntimeError("unlucky")
        self.total += action.amount
        won = self.total == self.target
        return Total(total=self.total, reward=float(won), done=won)

    @property
    def state(self):
        return State()


if __name__ == "__main__":
    app = create_fastapi_app(Counter, Add, Total, max_concurrent_envs=3)
    uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]), log_level="critical")
