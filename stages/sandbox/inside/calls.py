"""A response's functions run in one sandbox, and the tests that call them in another. This program is both ends.

Each end answers a line of JSON with a line of JSON. Only plain values pass: the tests rebuild each from its JSON, so
none has methods that the response wrote. Any other object stays where it is, and the tests get a `Remote` for it.
"""

from __future__ import annotations

import builtins
import json
import os
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

CONTAINERS: dict[str, Any] = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
NUMBERS = {"Fraction": "fractions", "Decimal": "decimal"}
# verl's judge gives these to a function, so the responses that it has paid use them without an import.
GIVEN = ("bisect", "collections", "functools", "heapq", "itertools", "math", "typing")


class NotPlain(Exception):
    """A test has passed something to the response that cannot leave its sandbox."""


def encode(value: Any, refer: Callable[[Any], int]) -> Any:
    """Return `value` for JSON. `refer` gives a number to an object that is not plain."""
    if value is None or isinstance(value, (bool, str, float)):
        return value
    if isinstance(value, int):
        return ["int", hex(value)]  # Python limits the decimal digits of a number
    if isinstance(value, (bytes, bytearray)):
        return ["bytes", value.hex()]
    if isinstance(value, complex):
        return ["complex", [value.real, value.imag]]
    if isinstance(value, dict):
        return ["dict", [[encode(key, refer), encode(item, refer)] for key, item in value.items()]]
    for name, kind in CONTAINERS.items():
        if isinstance(value, kind):
            return [name, [encode(item, refer) for item in value]]
    if NUMBERS.get(type(value).__name__) == type(value).__module__:
        return [type(value).__name__, str(value)]
    if type(value).__module__ == "numpy" and hasattr(value, "tolist"):
        return encode(value.tolist(), refer)
    return ["object", refer(value)]


def decode(data: Any, find: Callable[[int], Any]) -> Any:
    """Return the value that `encode` was given. `find` gives what stands for an object that is not plain."""
    if data is None or isinstance(data, (bool, str, float)):
        return data
    name, content = data
    if name == "int":
        return int(content, 16)
    if name == "bytes":
        return bytes.fromhex(content)
    if name == "complex":
        return complex(*map(float, content))
    if name == "dict":
        return {decode(key, find): decode(item, find) for key, item in content}
    if name == "Fraction":  # its parser would work out 1e999999999
        return __import__("fractions").Fraction(*map(int, content.split("/")))
    if name == "Decimal":
        return __import__("decimal").Decimal(str(content))
    if name == "object":
        return find(int(content))
    return CONTAINERS[name](decode(item, find) for item in content)


class Lines:
    """`Lines` takes over standard input and output, so that what the code prints is not taken for an answer."""

    def __init__(self) -> None:
        self._reading, self._writing = open(os.dup(0), "rb"), open(os.dup(1), "wb")  # noqa: SIM115
        nothing = os.open(os.devnull, os.O_RDWR)
        for standard in (0, 1, 2):
            os.dup2(nothing, standard)

    def read(self) -> Any:
        line = self._reading.readline()
        if not line:
            os._exit(0)
        return json.loads(line)

    def write(self, message: Any) -> None:
        self._writing.write(json.dumps(message).encode() + b"\n")
        self._writing.flush()


class Solution:
    """`Solution` runs the response's code. Object 0 is its module."""

    def __init__(self) -> None:
        self._objects: list[Any] = [ModuleType("solution")]

    def serve(self, lines: Lines) -> None:
        while True:
            action, *arguments = lines.read()
            try:
                lines.write(getattr(self, action)(*arguments))
            except Exception as error:
                kind = next(one for one in type(error).__mro__ if one.__module__ == "builtins")
                lines.write({"raised": kind.__name__, "message": str(error)[:1000]})

    def load(self, sources: list[str], with_imports: bool) -> dict[str, Any]:
        module = sys.modules["solution"] = self._objects[0]
        for name in GIVEN if with_imports else ():
            exec(f"import {name}, sys, re\nfrom {name} import *\nfrom builtins import *", vars(module))
        for source in sources:
            exec(compile(source, "solution.py", "exec", dont_inherit=True), vars(module))
        return {"value": None}

    def get(self, number: int, name: str) -> dict[str, Any]:
        return {"value": encode(getattr(self._objects[number], name), self._refer)}

    def items(self, number: int) -> dict[str, Any]:
        return {"value": encode(list(self._objects[number]), self._refer)}

    def truth(self, number: int) -> dict[str, Any]:
        return {"value": bool(self._objects[number])}

    def call(self, number: int, given: Any) -> dict[str, Any]:
        arguments, keywords = decode(given, self._objects.__getitem__)
        result = self._objects[number](*arguments, **keywords)
        changed = {"arguments": encode(arguments, self._refer)} if result is None else {}
        return {"value": encode(result, self._refer), **changed}

    def _refer(self, value: Any) -> int:
        self._objects.append(value)
        return len(self._objects) - 1


class Remote:
    """A `Remote` is an object of the response. It equals nothing but itself, and has no order or arithmetic."""

    def __init__(self, ask: Callable[[list[Any]], Any], number: int = 0) -> None:
        self.__ask, self.__number = ask, number

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # a library that looks for such a method must not find the response's
            raise AttributeError(name)
        return self.__value(self.__reply("get", name))

    def __iter__(self) -> Iterator[Any]:
        return iter(self.__value(self.__reply("items")))

    def __bool__(self) -> bool:
        return self.__reply("truth")["value"] is True

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        reply = self.__reply("call", encode((arguments, keywords), Remote.__number_of))
        result = self.__value(reply)
        # A function that gives a result may not change the input from which the test computes the right one.
        if result is None:
            for ours, theirs in zip(arguments, self.__value(reply, "arguments")):  # noqa: B905
                _update(ours, theirs)
        return result

    def __reply(self, action: str, *arguments: Any) -> Any:
        reply = self.__ask([action, self.__number, *arguments])
        if "raised" in reply:
            raise _error(str(reply["raised"]), str(reply["message"]))
        return reply

    def __value(self, reply: Any, key: str = "value") -> Any:
        return decode(reply[key], lambda number: Remote(self.__ask, number))

    @staticmethod
    def __number_of(value: Any) -> int:
        if not isinstance(value, Remote):
            raise NotPlain(f"a test passes a {type(value).__name__} to the response, and only plain values can pass")
        return value.__number


def _update(ours: Any, theirs: Any) -> None:
    """Repeat what the response has done to an argument in place."""
    if isinstance(ours, list) and isinstance(theirs, list):
        ours[:] = theirs
    elif isinstance(ours, (dict, set)) and isinstance(theirs, (dict, set)):
        ours.clear()
        ours.update(theirs)


def _error(name: str, message: str) -> Exception:
    """Return the response's exception, unless it would end a test's loop early, or pass for the test's own fault."""
    kind = getattr(builtins, name, None)
    if isinstance(kind, type) and issubclass(kind, Exception) and not issubclass(kind, (StopIteration, ImportError)):
        return kind(message)
    return RuntimeError(f"{name}: {message}")


def run_tests(lines: Lines) -> None:
    """Run each test that is sent. Its calls go out as `{"ask": ...}`, and its end as `{"error": ...}`."""
    import random

    def ask(request: list[Any]) -> Any:
        lines.write({"ask": request})
        return lines.read()

    solution = Remote(ask)
    while True:
        test = lines.read()
        random.seed(0)  # a group's responses meet the same cases
        names: dict[str, Any] = {"__name__": "__main__"}
        module = sys.modules["solution"] = ModuleType("solution")
        try:
            for name in test["modules"]:
                names[name] = __import__(name)
            exec(test["helpers"], names)
            for name in test["of_the_response"]:
                names[name] = getattr(solution, name)
                setattr(module, name, names[name])
            exec(compile(test["source"], "tests.py", "exec", dont_inherit=True), names)
        except BaseException as error:
            lines.write({"error": type(error).__name__, "message": str(error)[:1000]})
        else:
            lines.write({"error": None})


if __name__ == "__main__":
    if sys.argv[1] == "tests":
        run_tests(Lines())
    else:
        Solution().serve(Lines())
