"""A process that memest has started in place of a Python program or a shell script of the user's."""

from __future__ import annotations

import os
import sys
from dataclasses import replace
from typing import NoReturn

from memest.errors import MemestError
from memest.from_torch.command.collector import make_full_collections_rare
from memest.from_torch.command.following.journal import Journal
from memest.from_torch.command.launches import Launch, Shell
from memest.from_torch.command.ranks import VISIBLE
from memest.from_torch.command.resolving import resolve
from memest.from_torch.command.shell.starting import become_bash


def main(folder: str, job: str, *words: str) -> NoReturn:
    journal, launch = Journal(folder), resolve(words, os.environ)
    if launch is None:
        sys.exit(f"{words[0]}: not found")
    if isinstance(launch.program, Shell):
        become_bash(launch.program, journal, job)
    _run_python(launch, journal, job)


def _run_python(launch: Launch, journal: Journal, job: str) -> NoReturn:
    from memest.from_torch.command.following.reporting import Reporter
    from memest.from_torch.command.messages import Ending, Facts, Order, Outcome

    reporter = Reporter(journal, job, launch.name)
    order: Order = journal.order()
    # It is one rank of several only if its own variables say so.
    options = replace(order.options, devices=1, given=order.options.given - {"devices"})
    order = replace(order, launch=launch._replace(variables=dict(os.environ)), options=options, job=job)
    if order.is_real:
        os.environ[VISIBLE] = str(order.gpu.uuid)
    else:
        make_full_collections_rare()
    try:
        from memest.from_torch.command.server import run_in_this_process

        run_in_this_process(order, reporter.tell, reporter.finish)
    except MemestError as error:
        reporter.finish(Outcome(Ending("failed", error.text, status=1), False, False, 0, "", Facts(), launch.name))
