"""The runs of a pipeline: one as each rank that the first sends to or receives from, directly or through others."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

from memest.from_torch.command.messages import Order, Outcome
from memest.from_torch.gpu.record.traffic import Channel, Mail, Traffic, Turn, message_in
from memest.notes import Note, Text, as_string, listed
from memest.progress import report_progress
from memest.result import Stage
from memest.timeline.allocator_settings import settings_in
from memest.timeline.replay import replay
from memest.timeline.torch_allocator import torch_allocator

_MAX_RANKS = 32
_MAX_RUNS_OF_A_RANK = 6
_UNSEEN = (
    "Rank {} sends rank {} a tensor of {:,} elements that memest's run of that rank never received. "
    "Measure the job on its GPUs."
)
_UNSETTLED = "The run as {} read other messages than its neighbours sent. Measure the job on its GPUs."


def with_all_stages(run: Callable[[Order], Outcome], order: Order) -> Outcome:
    """Each rank is a process on a card of its own, with the doubts of all. Most scripts take only the first run.

    Ranks tell each other their shapes as they run. So a rank runs again until it has read what the others did send.
    """
    outcomes = {0: run(order)}
    if several := outcomes[0].processes:  # one of them may be a pipeline, whose other ranks are then not run
        outcomes[0].doubts += [each.traffic.doubt for each in several if each.traffic]
    if several or not outcomes[0].traffic:
        return outcomes[0]
    runs = {0: 1}
    while (rank := _next_rank(outcomes, runs)) is not None:
        report_progress(f"Running as rank {rank}")
        outcomes[rank] = run(replace(order, turn=Turn(rank, _mail(outcomes))))
        runs[rank] = runs.get(rank, 0) + 1
    return _combined(dict(sorted(outcomes.items())), order)


def _all_traffic(outcomes: Mapping[int, Outcome]) -> dict[int, Traffic]:
    return {rank: traffic for rank, outcome in outcomes.items() if (traffic := outcome.traffic)}


def _mail(outcomes: Mapping[int, Outcome]) -> Mail:
    return {channel: sent for each in _all_traffic(outcomes).values() for channel, sent in each.sent.items()}


def _next_rank(outcomes: Mapping[int, Outcome], runs: Mapping[int, int]) -> int | None:
    """Shapes go down the pipeline and those of the gradients come back up, so new ranks come first, then the last."""
    if (new := _ranks_not_run(outcomes)) and len(outcomes) < _MAX_RANKS:
        return min(new)
    return max((rank for rank in _out_of_date(outcomes) if runs[rank] < _MAX_RUNS_OF_A_RANK), default=None)


def _ranks_not_run(outcomes: Mapping[int, Outcome]) -> set[int]:
    channels = (channel for each in _all_traffic(outcomes).values() for channel in (*each.sent, *each.received))
    return {rank for each in channels if not each.is_broadcast for rank in (each.sender, *each.receivers)} - {*outcomes}


def _out_of_date(outcomes: Mapping[int, Outcome], with_guesses: bool = False) -> Iterator[int]:
    """The ranks that read other messages than were sent. A guess is one that was read and never sent."""
    mail = _mail(outcomes)

    def differs(channel: Channel, number: int, read: bytes | None) -> bool:
        return (with_guesses or channel in mail) and read != message_in(mail, channel, number)

    for rank, traffic in _all_traffic(outcomes).items():
        if any(differs(channel, *each) for channel, read in traffic.received.items() for each in enumerate(read)):
            yield rank


def _combined(outcomes: Mapping[int, Outcome], order: Order) -> Outcome:
    names = {rank: _name(rank, outcome) for rank, outcome in outcomes.items()}
    stages = [Stage(names[rank], rank, _allocated(outcome, order)) for rank, outcome in outcomes.items()]
    hosts = [each.recording.host for each in outcomes.values() if each.recording and each.recording.host]
    host = max(hosts, key=lambda host: host.per_process, default=None)

    def shown(rank: int) -> Outcome:
        recording = outcomes[rank].recording
        assert recording
        marked = tuple(replace(each, is_shown=each.rank == rank) for each in stages)
        return replace(outcomes[rank], recording=replace(recording, stages=marked, host=host))

    # A rank that fails starves those after it, so the first failure is the one to show.
    failed = next((rank for rank, outcome in outcomes.items() if outcome.ending.how in ("failed", "exited")), None)
    whole = shown(failed or 0)
    doubts = [*whole.doubts, *_about_messages(outcomes, names)]
    for other in outcomes.keys() - {failed or 0}:
        doubts += _doubts_of(outcomes[other], names[other])
    whole.doubts = list(dict.fromkeys(doubts))
    whole.asked_about_card = any(each.asked_about_card for each in outcomes.values())
    if failed is None:
        whole.processes, whole.groups = tuple(map(shown, outcomes)), tuple((at,) for at in range(len(outcomes)))
    return whole


def _name(rank: int, outcome: Outcome) -> str:
    stages = traffic.stages if (traffic := outcome.traffic) else ()
    numbers = as_string(listed([*map(str, stages)]))
    return f"stage{'s' * (len(stages) > 1)} {numbers} (rank {rank})" if stages else f"rank {rank}"


def _allocated(outcome: Outcome, order: Order) -> int:
    assert outcome.recording
    simulation = outcome.recording.simulation(order.gpu)
    settings = simulation.allocator_settings or settings_in(os.environ)
    return replay(simulation.timeline, torch_allocator(order.options, None, settings)).allocated


def _about_messages(outcomes: Mapping[int, Outcome], names: Mapping[int, str]) -> Iterator[Text]:
    traffic = _all_traffic(outcomes)
    if _ranks_not_run(outcomes):
        yield traffic[0].doubt
    yield from (_UNSETTLED.format(names[rank]) for rank in _out_of_date(outcomes, with_guesses=True))
    for channel in (each for each in _mail(outcomes) if not each.is_broadcast):
        (receiver,) = channel.receivers
        has_finished = receiver in outcomes and outcomes[receiver].ending.how == "finished"
        if has_finished and (receiver not in traffic or channel not in traffic[receiver].received):
            yield _UNSEEN.format(channel.sender, receiver, channel.elements)
            return


def _doubts_of(outcome: Outcome, name: str) -> Iterator[Text]:
    assert outcome.recording
    yield from (*outcome.doubts, *outcome.recording.doubts)
    if outcome.ending.how != "finished":
        yield Note("In {}: {}", name, outcome.ending.doubt or outcome.ending.text)
