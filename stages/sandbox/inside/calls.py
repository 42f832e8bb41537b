"""A response's functions run in one sandbox, and the tests that call them in another. This program is both ends.

Each end answers a line of JSON with a line of JSON. Only plain values pass: the tests rebuild each from its JSON, so
none has methods that the response wrote. Any other object stays where it is, and the tests get a `Remote` for it.
"""

from __future__ import annotations

import builtins
import json
import os
import sys
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterator
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import Any

# A subclass stands before its base.
MAPPINGS: dict[str, Any] = {kind.__name__: kind for kind in (Counter, OrderedDict, dict)}
CONTAINERS: dict[str, Any] = {kind.__name__: kind for kind in (list, tuple, set, frozenset, deque)}
MUTABLE = (list, dict, set, deque)
# From a class to its module, and to the method that reads its `str` back.
AS_TEXT = {"Decimal": ("decimal", "__call__")}
AS_TEXT |= dict.fromkeys(("date", "datetime", "time"), ("datetime", "fromisoformat"))
# verl's judge imports these for a function, so the responses that it has paid use them as they are.
COMMON_MODULES = (
    *("string", "re", "datetime", "collections", "heapq", "bisect", "copy", "math", "random", "statistics"),
    *("itertools", "functools", "operator", "io", "sys", "json", "builtins", "typing"),
)
DEEPEST_RECURSION = 10**5
OPERATIONS: dict[str, Callable[..., Any]] = {
    **{function.__name__: function for function in (getattr, setattr, len, next, str, bool, list, isinstance)},
    "getitem": lambda owner, key: owner[key],
    "setitem": lambda owner, key, value: owner.__setitem__(key, value),
    "equals": lambda one, other: bool(one == other),
}


class NotPlain(Exception):
    """A test has passed something to the response that cannot leave its sandbox."""


def encode(value: Any, other: Callable[[Any], list[Any]]) -> Any:
    """Return `value` for JSON. `other` encodes an object that is not plain."""
    kind = type(value)
    if value is None or isinstance(value, bool) or issubclass(kind, (str, float)):
        return value
    if issubclass(kind, int):
        return ["int", hex(value)]  # Python limits the decimal digits of a number
    if issubclass(kind, (bytes, bytearray)):
        return ["bytes", value.hex()]
    if issubclass(kind, complex):
        return ["complex", [value.real, value.imag]]
    for name in (name for name, base in MAPPINGS.items() if issubclass(kind, base)):
        return [name, [[encode(key, other), encode(item, other)] for key, item in value.items()]]
    for name in (name for name, base in CONTAINERS.items() if issubclass(kind, base)):
        return [name, [encode(item, other) for item in value]]
    if (kind.__module__, kind.__name__) == ("fractions", "Fraction"):
        return ["Fraction", [hex(value.numerator), hex(value.denominator)]]
    if AS_TEXT.get(kind.__name__, "?")[0] == kind.__module__:
        return [kind.__name__, str(value)]
    if kind.__module__ == "numpy" and hasattr(value, "tolist"):
        return encode(value.tolist(), other)
    return other(value)


def decode(data: Any, other: Callable[[str, Any], Any]) -> Any:
    """Return the value that `encode` was given. `other` decodes what its namesake there has made."""
    if data is None or isinstance(data, (bool, str, float)):
        return data
    name, content = data
    if name == "int":
        return int(content, 16)
    if name == "bytes":
        return bytes.fromhex(content)
    if name == "complex":
        return complex(*map(float, content))
    if name in MAPPINGS:
        return MAPPINGS[name]({decode(key, other): decode(item, other) for key, item in content})
    if name in CONTAINERS:
        return CONTAINERS[name](decode(item, other) for item in content)
    if name == "Fraction":
        return __import__("fractions").Fraction(*(int(part, 16) for part in content))
    if name in AS_TEXT:
        module, reader = AS_TEXT[name]
        return getattr(getattr(__import__(module), name), reader)(str(content))
    return other(name, content)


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

    def __init__(self, lines: Lines) -> None:
        self._lines = lines
        self._objects: list[Any] = [ModuleType("solution")]
        self._numbers: dict[int, int] = {}  # by `id`
        self._copies: dict[int, Any] = {}  # of the tests' own objects, in one request

    def serve(self) -> None:
        while True:
            action, given = self._lines.read()
            try:
                self._lines.write(self._load(*given) if action == "load" else self._perform(action, given))
            except Exception as error:
                own, base = _lineage(type(error))
                self._lines.write({"raised": own, "base": base, "message": str(error)[:1000]})

    def _load(self, sources: list[str], with_imports: bool) -> dict[str, Any]:
        module = sys.modules["solution"] = self._objects[0]
        if with_imports:  # as built-ins, or a task that asks for `gcd` would find one in an empty response
            given = vars(module)["__builtins__"] = dict(vars(builtins))
            stars = "".join(f"from {name} import *\n" for name in COMMON_MODULES)
            exec(f"{stars}import {', '.join(COMMON_MODULES)}", given)
        for source in sources:
            exec(compile(source, "solution.py", "exec", dont_inherit=True), vars(module))
        return {"value": None}

    def _perform(self, action: str, given: Any) -> dict[str, Any]:
        self._copies = {}
        if action != "call":
            return {"value": encode(OPERATIONS[action](*decode(given, self._find)), self._refer)}
        function, positional, keywords = decode(given, self._find)
        arguments = [*positional, *keywords.values()]
        mutable = {at: one for at, one in enumerate(arguments) if isinstance(one, MUTABLE)}
        before = {at: encode(one, self._refer) for at, one in mutable.items()}
        result = function(*positional, **keywords)
        after = {at: encode(one, self._refer) for at, one in mutable.items()}
        changed = [[at, after[at]] for at in mutable if json.dumps(after[at]) != json.dumps(before[at])]
        returned = [at for at, one in mutable.items() if one is result]
        return {"value": encode(result, self._refer), "changed": changed, "returned": returned}

    def _refer(self, value: Any) -> list[Any]:
        if isinstance(value, type) and issubclass(value, Exception):
            return ["error", _lineage(value)]
        if id(value) not in self._numbers:
            self._numbers[id(value)] = len(self._objects)
            self._objects.append(value)
        return ["object", self._numbers[id(value)]]

    def _find(self, name: str, content: Any) -> Any:
        if name == "object":
            return self._objects[content]
        if name == "function":
            return partial(self._call_back, content)
        if name == "iterator":
            return iter(decode(content, self._find))
        if name == "built-in":
            return getattr(builtins, content)
        number, class_name, attributes = content
        if number not in self._copies:
            kind: Any = getattr(self._objects[0], class_name, SimpleNamespace)
            self._copies[number] = kind.__new__(kind)
            vars(self._copies[number]).update(decode(attributes, self._find))
        return self._copies[number]

    def _call_back(self, number: int, *arguments: Any) -> Any:
        self._lines.write({"call_back": number, "arguments": encode(arguments, self._refer)})
        return decode(self._lines.read(), self._find)


def _lineage(kind: type) -> list[str]:
    """Return an exception's own name, and that of the built-in one from which it descends."""
    return [kind.__name__, next(one for one in kind.__mro__ if one.__module__ == "builtins").__name__]


class Caller:
    """A `Caller` is the tests' end of one test. `ask` sends a line to the response, and returns its answer.

    What a function does to its arguments reaches the test only if it returns None, or if the caller `is_faithful`.
    Otherwise it could change the input from which the test computes the right result.
    """

    def __init__(self, ask: Callable[[Any], Any], is_faithful: bool = False) -> None:
        self._ask, self._is_faithful = ask, is_faithful
        self.has_withheld = False
        self._remotes: dict[int, Remote] = {}
        self._errors: dict[str, type[Exception]] = {}
        self._functions: list[Callable[..., Any]] = []
        self._copied: dict[int, Any] = {}  # by `id`, in one request
        self.module = self._find("object", 0)

    def perform(self, action: str, *arguments: Any) -> Any:
        return decode(self._request(action, arguments)["value"], self._find)

    def call(self, function: Remote, positional: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        reply = self._request("call", (function, positional, keywords))
        result, arguments = decode(reply["value"], self._find), [*positional, *keywords.values()]
        if result is not None and not self._is_faithful:
            self.has_withheld |= bool(reply["changed"] or reply["returned"])
            return result
        for at, theirs in reply["changed"]:
            _update(arguments[at], decode(theirs, self._find))
        return arguments[reply["returned"][0]] if reply["returned"] else result

    def _request(self, action: str, given: Any) -> Any:
        self._copied = {}
        reply = self._ask([action, encode(given, self._hand_over)])
        while "call_back" in reply:
            result = self._functions[reply["call_back"]](*decode(reply["arguments"], self._find))
            reply = self._ask(encode(result, self._hand_over))
        if "raised" in reply:
            if (action, reply["base"]) == ("next", "StopIteration"):
                raise StopIteration
            raise self._find("error", [reply["raised"], reply["base"]])(str(reply["message"]))
        return reply

    def _hand_over(self, value: Any) -> list[Any]:
        """Encode an object of the tests. The response may call a function, and gets a copy of anything else."""
        if type(value) is Remote:
            return ["object", value.__rota__[1]]
        name = getattr(value, "__name__", "")
        if getattr(builtins, name, None) is value:
            return ["built-in", name]
        if callable(value):
            self._functions.append(value)
            return ["function", len(self._functions) - 1]
        if isinstance(value, range):
            return ["list", [encode(item, self._hand_over) for item in value]]
        if isinstance(value, Iterator):
            return ["iterator", encode(list(value), self._hand_over)]
        if type(value).__module__ != "__main__" or not hasattr(value, "__dict__"):
            raise NotPlain(f"it passes a {type(value).__name__} to the response")
        is_new, self._copied[id(value)] = id(value) not in self._copied, value
        return ["copy", [id(value), type(value).__name__, encode(vars(value), self._hand_over) if is_new else None]]

    def _find(self, name: str, content: Any) -> Any:
        if name == "object":
            return self._remotes.setdefault(int(content), Remote(self, int(content)))
        own, base = map(str, content)
        kind = getattr(builtins, base, None)
        # `StopIteration` would end a test's loop as if every case had passed.
        if not (isinstance(kind, type) and issubclass(kind, Exception)) or issubclass(kind, StopIteration):
            kind = RuntimeError
        is_plain = own == base or own == NotPlain.__name__
        return kind if is_plain else self._errors.setdefault(own, type(own[:60], (kind,), {}))


class Remote:
    """A `Remote` is an object of the response. It equals no plain value, and has no order or arithmetic."""

    __rota__: tuple[Caller, int]

    def __init__(self, caller: Caller, number: int) -> None:
        object.__setattr__(self, "__rota__", (caller, number))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # a library that looks for such a method must not find the response's
            raise AttributeError(name)
        return self.__rota__[0].perform("getattr", self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        self.__rota__[0].perform("setattr", self, name, value)

    def __getitem__(self, key: Any) -> Any:
        return self.__rota__[0].perform("getitem", self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        self.__rota__[0].perform("setitem", self, key, value)

    def __call__(self, /, *positional: Any, **keywords: Any) -> Any:
        return self.__rota__[0].call(self, positional, keywords)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.__rota__[0].perform("list", self))

    def __next__(self) -> Any:
        return self.__rota__[0].perform("next", self)

    def __len__(self) -> int:
        return int(self.__rota__[0].perform("len", self))

    def __str__(self) -> str:
        return "".join(self.__rota__[0].perform("str", self))

    def __bool__(self) -> bool:
        return self.__rota__[0].perform("bool", self) is True

    def __eq__(self, other: object) -> bool:
        return type(other) is Remote and self.__rota__[0].perform("equals", self, other) is True

    def __hash__(self) -> int:
        return 0

    def __instancecheck__(self, value: Any) -> bool:
        return type(value) is Remote and self.__rota__[0].perform("isinstance", value, self) is True


def _update(ours: Any, theirs: Any) -> None:
    """Repeat what the response has done to an argument in place."""
    if isinstance(ours, MUTABLE) and isinstance(theirs, MUTABLE):
        ours.clear()
        (ours.update if isinstance(ours, (dict, set)) else ours.extend)(theirs)


def run_test(test: dict[str, Any], caller: Caller) -> dict[str, Any]:
    import random

    random.seed(0)  # a group's responses meet the same cases
    names: dict[str, Any] = {"__name__": "__main__"}
    module = sys.modules["solution"] = ModuleType("solution")
    try:
        names.update({name: __import__(name) for name in test["modules"]})
        exec(test["helpers"], names)
        for name in test["of_the_response"]:
            names[name] = getattr(caller.module, name)
            setattr(module, name, names[name])
        exec(compile(test["source"], "tests.py", "exec", dont_inherit=True), names)
    except BaseException as error:
        if not (isinstance(error, SystemExit) and not error.code):  # only the test itself can raise that here
            return {"error": type(error).__name__, "message": str(error)[:1000]}
    return {"error": None}


def run_tests(lines: Lines) -> None:
    """Run each test that is sent. Its calls go out as `{"ask": ...}`, and its end as `{"error": ...}`."""

    def ask(request: Any) -> Any:
        lines.write({"ask": request})
        return lines.read()

    while True:
        test, caller = lines.read(), Caller(ask)
        outcome = run_test(test, caller)
        if caller.has_withheld and not outcome["error"]:  # the test may be that the input stays as it was
            outcome = run_test(test, Caller(ask, is_faithful=True))
        lines.write(outcome)


if __name__ == "__main__":
    sys.setrecursionlimit(DEEPEST_RECURSION)
    if sys.argv[1] == "tests":
        run_tests(Lines())
    else:
        Solution(Lines()).serve()
