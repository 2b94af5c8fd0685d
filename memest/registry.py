"""A table of rules that fills as their modules are imported."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

Rule = TypeVar("Rule", bound=Callable[..., Any])


class Registry(dict[str, Callable[..., Any]]):
    """Rules by operator name."""

    def register(self, *operators: str) -> Callable[[Rule], Rule]:
        def add(rule: Rule) -> Rule:
            self.update(dict.fromkeys(operators, rule))
            return rule

        return add
