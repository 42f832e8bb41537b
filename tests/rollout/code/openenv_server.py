"""A server on OpenEnv's own package, with an environment of each kind. It serves the socket that it is given."""

import socket
import sys

import uvicorn
from fastapi import FastAPI
from fastmcp import FastMCP
from openenv.core.env_server import (
    Action,
    CallToolAction,
    CallToolObservation,
    Environment,
    MCPEnvironment,
    Observation,
    State,
    create_fastapi_app,
)


class Word(Action):
    text: str


class Move(Action):
    row: int
    column: int


class Told(Observation):
    message: str


class Letters(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def reset(self, seed=None, steps=2, name="nobody"):
        self.left = steps
        return Told(message=f"Seed {seed} for {name}.", metadata={"answer": "hidden"})

    def step(self, action):
        self.left -= 1
        reward = len(action.text) if isinstance(action, Word) else action.row * action.column
        return Told(message=f"{self.left} left", reward=reward, done=not self.left)


class Total(MCPEnvironment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def __init__(self):
        tools = FastMCP("total")

        @tools.tool
        def add(a: int, b: int) -> int:
            """Adds two numbers to the total."""
            self.total += a + b
            return self.total

        super().__init__(tools)

    def reset(self, **_):
        self.total = 0
        return Observation()

    async def step_async(self, action, **options):
        observation = await super().step_async(action, **options)
        if isinstance(action, CallToolAction) and not observation.error:
            observation.reward, observation.done = 1, self.total >= 6
        return observation

    def _step_impl(self, action, **_):
        raise NotImplementedError


app = FastAPI()
app.mount("/letters", create_fastapi_app(Letters, Word, Told, max_concurrent_envs=64))
app.mount("/single", create_fastapi_app(Letters, Word, Told, max_concurrent_envs=1))
app.mount("/moves", create_fastapi_app(Letters, Move, Told, max_concurrent_envs=64))
app.mount("/total", create_fastapi_app(Total, CallToolAction, CallToolObservation, max_concurrent_envs=64))
uvicorn.Server(uvicorn.Config(app, log_level="error")).run([socket.socket(fileno=int(sys.argv[1]))])
