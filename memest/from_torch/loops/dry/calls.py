"""Reads the calls in a loop's body. Python code is followed into, and anything else is work that the dry loop skips."""

from __future__ import annotations

import ast
import functools
import math
import re
from collections.abc import Sequence
from dataclasses import replace
from io import IOBase
from types import MethodType
from typing import Any

import torch

from memest.from_torch.loops.dry import functions
from memest.from_torch.loops.dry.code import Line
from memest.from_torch.loops.dry.counting import Rewindable, make_rewindable
from memest.from_torch.loops.dry.following import Keywords
from memest.from_torch.loops.dry.functions import is_among
from memest.from_torch.loops.dry.methods import Methods
from memest.from_torch.loops.dry.values import (
    NONE,
    Cause,
    Computed,
    Constant,
    Function,
    Group,
    Items,
    Number,
    Unknown,
    Value,
    is_computable,
    sequence,
    unknown_from,
)
from memest.from_torch.loops.dry.variables import MISSING, attribute_of
from memest.from_torch.loops.observed import is_users
from memest.from_torch.loops.syntax import yields


class Calls(Methods):
    statement: ast.expr | None = None  # the call that is being read for its effect alone

    def read_Call(self, node: ast.Call) -> Value:
        if isinstance(node.func, ast.Attribute):
            owner = self.value(node.func.value)
            args, keywords, is_whole = self.arguments(node)
            if is_whole and (result := self.method(node, owner, node.func.attr, args, keywords)) is not None:
                return result
            function = self.attribute(node.func, owner, node.func.attr)
            if not isinstance(function, Constant | Function):
                self._note_file(node.func.attr, [owner, *args])
                return self.unknown_method(node, owner, node.func.attr, [*args, *keywords.values()])
        else:
            function = self.value(node.func)
            if isinstance(function, Constant) and function.value is next and node.args:
                self._prepare_iterator(node.args[0])
            args, keywords, is_whole = self.arguments(node)
        if not is_whole:  # the parameters that no argument is known for are unknown
            keywords = {**keywords, "": unknown_from([*args, *keywords.values()], Cause.TENSOR)}
        return self.call(node, function, args, keywords)

    def arguments(self, node: ast.Call) -> tuple[list[Value], dict[str, Value], bool]:
        args, is_whole = self.spread(node.args)
        keywords: dict[str, Value] = {}
        for keyword in node.keywords:
            value = self._attributes(keyword) or self.value(keyword.value)
            if keyword.arg:
                keywords[keyword.arg] = value
            elif isinstance(value, Group):
                keywords |= value.members
            elif isinstance(value, Constant) and isinstance(value.value, dict):
                keywords |= {name: self.value_of(each) for name, each in value.value.items()}
            else:
                keywords[f"**{len(keywords)}"], is_whole = value, False
        if not is_whole and any(isinstance(each, ast.Starred) for each in node.args):
            known = next(at for at, each in enumerate(node.args) if isinstance(each, ast.Starred))
            args, keywords["*"] = args[:known], unknown_from(args[known:])
        return args, keywords, is_whole

    def _attributes(self, keyword: ast.keyword) -> Value | None:
        """For `**vars(args)`."""
        node = keyword.value
        if keyword.arg or not (isinstance(node, ast.Call) and re.fullmatch(r"vars\([\w.]+\)", ast.unparse(node))):
            return None
        function, owner = self.value(node.func), self.value(node.args[0])
        if not (isinstance(function, Constant) and function.value is vars and isinstance(owner, Constant)):
            return None
        return Group(dict, {name: self.attribute(node, owner, name) for name in vars(owner.value)})

    def call(self, node: ast.expr, function: Value, args: Sequence[Value], keywords: Keywords) -> Value:
        operands = [*args, *keywords.values()]
        if isinstance(function, Function):
            result = None if yields(function.node) else self.follow(node, function, args, keywords)
            return result or self.skip(node, operands)
        if not isinstance(function, Constant):
            return self.skip(node, [function, *operands], Cause.TENSOR)
        real = function.value
        if isinstance(real, torch.nn.Module):
            self.mark(self.identity(node), is_heavy=True)
            self.tensor_work += 1
        if isinstance(real, functools.partial):
            given = {name: self.value_of(each) for name, each in real.keywords.items()}
            return self.call(node, Constant(real.func), [*map(self.value_of, real.args), *args], {**given, **keywords})
        if (result := self._built_in(node, real, args, keywords)) is not None:
            return result
        self._note_loading(real, operands)
        readable = self.readable(real, operands)
        if (
            readable
            and not yields(readable[0].node)
            and (result := self.follow(node, readable[0], [*readable[1], *args], keywords))
        ):
            return result
        if (cause := functions.harmless_result(real)) is not None:
            result = unknown_from(operands, cause)
            return replace(result, draws=frozenset([self.site(node)])) if cause == Cause.CLOCK else result
        if functions.generator_of(real) is not None:
            return unknown_from([self.skip(node, operands)], Cause.CHANCE)
        if functions.is_tensorboards(real):  # its numbers are those of steps, and no sizes
            return self.skip(node, [each for each in operands if not isinstance(each, Computed)])
        package = functions.package_of(real)
        if functions.asks_about_the_job(real):
            return Unknown(Cause.SHAPE)
        self.tensor_work += package in ("torch", "memest")
        if functions.makes_a_tensor(real):
            self.work(self.identity(node), args, takes_sizes=True)
            self.sightings.unforeseen_sizes |= unknown_from(args).draws
        if isinstance(real, MethodType) and node is self.statement:
            self.count_call(real.__self__)
        if is_among(real, functions.SELECTING) and unknown_from(operands).cause == Cause.CONTENTS:
            return replace(unknown_from([self.skip(node, operands, Cause.CONTENTS)]), has_hidden_length=True)
        makes_data = isinstance(real, type | torch.nn.Module) or package.startswith(
            ("torch", "memest", "numpy", "copy")
        )
        return self.skip(node, operands, Cause.TENSOR if makes_data else Cause.RESULT)

    def _note_loading(self, real: Any, operands: Sequence[Value]) -> None:
        """Notes what a preview of the loop's data needs to know."""
        owner, given = getattr(real, "__self__", None), [x.value for x in operands if isinstance(x, Constant)]
        self.sightings.sources |= {id(each): each for each in (owner, *given) if functions.is_generator(each)}
        if self.is_in_library or is_users(getattr(getattr(real, "__code__", None), "co_filename", "<frozen")):
            return
        name = getattr(real, "__name__", "")
        # An open file and the channel from another process move on by themselves.
        if functions.receives(owner, name) or (isinstance(owner, IOBase) and functions.may_read_a_file(name)):
            self.sightings.opens_files, self.sightings.samples = True, math.inf
        self._note_file(name, operands)

    def _note_file(self, function: str, operands: Sequence[Value]) -> None:
        modes = [x.value for x in operands if isinstance(x, Constant) and isinstance(x.value, str)]
        writes = function == "open" and any(re.fullmatch("[awx][bt+]*", each) for each in modes)
        # A bare result is mostly a path that is joined from constants.
        changes = any(not isinstance(x, Constant) and x != Unknown(Cause.RESULT) for x in operands)
        self.sightings.opens_files |= (
            changes and functions.may_read_a_file(function) and not (writes or self.is_in_library)
        )

    def _built_in(self, node: ast.expr, real: Any, args: Sequence[Value], keywords: Keywords) -> Value | None:
        operands, first = [*args, *keywords.values()], args[0] if args else NONE
        owner = first.value if isinstance(first, Constant) else MISSING
        if functions.is_exit(real):
            self.jump(self.leaving[0])
            return NONE
        if real is enumerate or (real is zip and not keywords.get("")):
            return Items(real, tuple(operands if real is enumerate else args))
        if functions.package_of(real) == "tqdm" and getattr(real, "__name__", "") in ("tqdm", "trange") and args:
            return self.call(node, Constant(range), args, {}) if real.__name__ == "trange" else first
        if real is dict and not args and "" not in keywords:
            return Group(dict, dict(keywords))
        if real is super and self.stack and not args:
            return self._super()
        if real in (getattr, hasattr) and owner is not MISSING and len(args) > 1 and isinstance(args[1], Constant):
            exists = not _is_undefined(self.known(attribute_of(owner, args[1].value)))
            self.home(attribute_of(owner, args[1].value))
            if real is hasattr or not exists:
                return Constant(exists) if real is hasattr else args[-1]
            return self.attribute(node, first, args[1].value)
        if real is getattr and len(args) > 1 and isinstance(args[1], Computed):
            return self.skip(node, [first, replace(args[1], made_of=frozenset())])  # each name has to run
        if real is next and isinstance(node, ast.Call) and (item := self._next(node, args)):
            return item
        if (
            real in (len, next, iter)
            and owner is not MISSING
            and (method := self.method_of(owner, f"__{real.__name__}__"))
        ):
            return self.call(node, method, [], {})
        if real is next and isinstance(first, Constant) and not self.is_in_library:
            self.sightings.sources[id(owner)] = owner
            return replace(unknown_from([self.skip(node, operands)]), draws=frozenset([self.site(node)]))
        if real is len:
            return self._length(first)
        if is_among(real, functions.ABOUT_TYPES):
            is_whole = all(isinstance(each, Constant) or is_computable(each) for each in (first, *_flat(args[1:])))
            return self._pure(real, args, keywords) if is_whole else Unknown(Cause.SHAPE)
        if (generator := functions.generator_of(real)) is not None:
            return self._draw(generator, real, args, keywords)
        if not functions.is_pure(real):
            return None
        if all(map(is_computable, operands)):
            return self._pure(real, args, keywords)
        if real in (list, tuple) and (members := self.members(first)) is not None:
            return sequence(members, real)
        result = self.mixed(operands)
        if result.cause != Cause.TENSOR:
            return replace(result, number=Number.WHOLE) if real is int and result.number else result
        if real in (int, float, bool, round) or functions.package_of(real) == "math":
            return replace(result, cause=Cause.CONTENTS, number=Number.WHOLE if real is int else Number.NO)
        return self.skip(node, operands, Cause.TENSOR)

    def _prepare_iterator(self, node: ast.expr) -> None:
        if isinstance(node, ast.Name):
            make_rewindable(self.scope.variable(node.id))
        elif isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
            owner = self.value(node.value)
            if isinstance(owner, Constant) and node.attr in getattr(owner.value, "__dict__", ()):
                make_rewindable(attribute_of(owner.value, node.attr))

    def _next(self, node: ast.Call, args: Sequence[Value]) -> Value | None:
        """Of a generator expression, which was read as a list, or of an iterator that can be read ahead."""
        is_whole = all(isinstance(each, Constant | Computed) or is_computable(each) for each in args)
        if not (args and node.args) or not (is_whole or isinstance(args[0], Group)):
            return None
        first, others = args[0], ", {}" * (len(args) - 1)
        if isinstance(node.args[0], ast.GeneratorExp):
            if isinstance(first, Group):
                return [*first.members.values(), *args[1:], None][0]
            return self.apply(f"next(iter({{}}){others})", args, 3, is_plain=all(map(is_computable, args)))
        if isinstance(first, Constant) and isinstance(first.value, Rewindable) and not self._is_shared(first.value):
            self.generators[id(first.value)] = first.value
            item = self.compute(f"next({{}}{others})".format(*map(self.code_of, args)), work=8)
            self.out.append(Line(None, item.code, 0))  # an item that isn't used is taken too
            return item
        return None

    def _pure(self, real: Any, args: Sequence[Value], keywords: Keywords, work: int = 3, **facts: Any) -> Value:
        template = ", ".join([*["{}"] * len(args), *(f"{name}={{}}" for name in keywords)])
        if not all(name.isidentifier() for name in keywords):
            return Unknown(Cause.HIDDEN)
        work *= 10 if functions.package_of(real) == "numpy" else 1
        operands = [Constant(real), *args, *keywords.values()]
        if facts:
            return self.compute(f"{{}}({template})".format(*map(self.code_of, operands)), work=work, **facts)
        return self.apply(f"{{}}({template})", operands, work)

    def _draw(self, generator: Any, real: Any, args: Sequence[Value], keywords: Keywords) -> Value | None:
        """Draws are made in the dry loop, as long as nothing else draws from the generator."""
        operands = [*args, *keywords.values()]
        is_whole = all(
            (isinstance(each, Constant) and isinstance(each.value, list)) or is_computable(each) for each in operands
        )
        is_array = "size" in keywords or (real.__name__ in ("rand", "randn", "random", "random_sample") and args)
        if self._is_shared(generator) or is_array or not is_whole:
            return None
        self.generators[id(generator)] = generator
        is_plain = all(map(is_computable, operands))
        value = self._pure(real, args, keywords, 15, is_random=True, is_plain=is_plain)
        self.out.append(Line(None, self.code_of(value), 0))  # a draw that isn't used moves the generator on too
        return value

    def _is_shared(self, generator: Any) -> bool:
        """Whether code out of sight was found to take from it too."""
        return self.observed.rates.get((self.loops[0].site, id(generator)), 0) is None

    def _length(self, value: Value) -> Value:
        if isinstance(value, Group):
            return Constant(len(value.members))
        if shape := self.shape_of(value):
            return Constant(shape[0])
        if isinstance(value, Computed) or (isinstance(value, Constant) and not isinstance(value.value, torch.Tensor)):
            return self.apply("len({})", [value])
        if isinstance(value, Unknown) and value.has_hidden_length:
            return Unknown(Cause.HIDDEN)
        is_counted = isinstance(value, Unknown) and value.cause in (Cause.RESULT, Cause.HIDDEN)
        return Unknown(value.cause if is_counted else Cause.SHAPE)  # type: ignore[union-attr]

    def _super(self) -> Value:
        parameters = [*self.stack[-1].args.posonlyargs, *self.stack[-1].args.args]
        owner = self.read(self.scope.variable(parameters[0].arg)) if parameters else NONE
        kind = self.scope.variable("__class__").read()
        is_known = isinstance(owner, Constant) and kind is not MISSING and isinstance(owner.value, kind)
        return Constant(super(kind, owner.value)) if is_known else Unknown(Cause.TENSOR)  # type: ignore[union-attr]


def _is_undefined(value: Value) -> bool:
    return isinstance(value, Constant) and value.value is MISSING


def _flat(values: Sequence[Value]) -> list[Value]:
    return [part for each in values for part in (each.members.values() if isinstance(each, Group) else [each])]
