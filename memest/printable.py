"""The results that the API returns: the data of `memest.result`, which here prints itself through the reports."""

from __future__ import annotations

from dataclasses import dataclass

from memest import result
from memest.report import notebook_html, render


# These add no field, so they inherit the generated methods, which take 2 ms a class to make again.
@dataclass(frozen=True, init=False, repr=False, eq=False)
class Estimate(result.Estimate):
    """The memory that a job needs, layer by layer and at its peak. Every size is in bytes."""

    def __str__(self) -> str:
        return render(self, "table", keywords=True)

    def _repr_html_(self) -> str:
        return notebook_html(self)


@dataclass(frozen=True, init=False, repr=False, eq=False)
class Fit(result.Fit, Estimate):
    __doc__ = result.Fit.__doc__


@dataclass(frozen=True, init=False, repr=False, eq=False)
class Comparison(result.Comparison, Estimate):
    __doc__ = result.Comparison.__doc__


@dataclass(frozen=True, init=False, repr=False, eq=False)
class Verification(result.Verification, Estimate):
    """The estimate beside what a real run on the GPU measured."""
