"""Makes one outcome from those of all the processes of a command."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from memest.from_torch.command.following.journal import Journal
from memest.from_torch.command.following.overlap import at_one_time
from memest.from_torch.command.messages import Outcome, ScriptReading


def with_followed(first: Outcome, journal: Journal) -> Outcome:
    """It has the recording of one process that used the GPU, and lists them all if there are several."""
    entries = journal.entries()
    names = {each.job: each.text for each in entries if each.what == "python"}
    # A process that fails makes the one that started it fail too, so the later one knows the cause.
    outcomes: dict[str, Outcome] = {
        job: found for job in sorted(names, key=lambda job: -job.count(".")) if (found := journal.outcome(job))
    }
    outcomes[""] = first
    on_gpu = {job: outcomes[job] for job in ("", *names) if job in outcomes and outcomes[job].used_gpu}
    everything = list(outcomes.values())
    lead = max(
        on_gpu.values() or everything, key=lambda each: (bool(each.refusals), each.facts.trains, each.ran_a_model)
    )
    questions = {each.job for each in entries if each.what == "question" and first.ending.how == "finished"}
    causes = [x for job, x in outcomes.items() if x.ending.how != "finished" and not (job in questions and _says_no(x))]
    unfinished = [name for job, name in names.items() if job not in outcomes and not causes]
    whole = replace(
        lead,
        ending=causes[0].ending if causes else first.ending,
        imports=first.imports,
        doubts=[*(doubt for each in everything for doubt in each.doubts), *map(_was_ended, dict.fromkeys(unfinished))],
        assumptions=[*dict.fromkeys(line for each in everything for line in each.assumptions)],
        warnings=[line for each in everything for line in each.warnings],
        loaders=tuple(dict.fromkeys(loader for each in (lead, *everything) for loader in each.loaders)),
        is_compiled=any(each.is_compiled for each in everything),
        asked_about_card=any(each.asked_about_card for each in everything),
        secrets=frozenset().union(*(each.secrets for each in everything)),
        largest={key: value for each in everything for key, value in each.largest.items()},
        decisive_loops=frozenset().union(*(each.decisive_loops for each in everything)),
        has_skipped_keys=any(each.has_skipped_keys for each in everything),
        modules_to_watch=frozenset().union(*(each.modules_to_watch for each in everything)),
    )
    if len(on_gpu) > 1 or lead.gpus.ranks_per_card > 1:
        places = {job: place for place, job in enumerate(on_gpu)}
        groups = ([places[job] for job in group if job in places] for group in at_one_time(entries))
        whole.processes = tuple(on_gpu.values())
        whole.groups = tuple(sorted({each for group in groups for each in _by_card(sorted(group), whole.processes)}))
        whole.reading = _highest_reading(whole.processes, whole.groups) if lead.reading else None
    return whole


def _says_no(failed: Outcome) -> bool:
    """Scripts and libraries start Python to learn whether something works, and go on either way."""
    return failed.ending.how in ("failed", "exited") and not (failed.ending.memest_failed or failed.used_gpu)


def _was_ended(name: str) -> str:
    return (
        f"The process of {name} was ended before memest had seen its end, so its memory is unknown. Estimate it apart."
    )


def _by_card(group: Sequence[int], processes: Sequence[Outcome]) -> set[tuple[int, ...]]:
    given = {place: processes[place].gpus for place in group}
    ranks = [(place, gpus.cards) for place, gpus in given.items() for _ in range(gpus.ranks_per_card)]
    return {tuple(place for place, cards in ranks if card in cards) for _, own in ranks for card in own}


def _highest_reading(processes: Sequence[Outcome], groups: Sequence[Sequence[int]]) -> ScriptReading:
    """Of a real run. The peaks of processes that run at one time add up, as in the estimate."""
    sums = []
    for group in groups:
        readings = [reading for place in group if (reading := processes[place].reading)]
        sums.append(
            replace(
                next((each for each in readings if each.out_of_memory is not None), readings[0]),
                allocated=sum(each.allocated for each in readings),
                reserved=sum(each.reserved for each in readings),
                process=sum(each.process or 0 for each in readings) if all(x.process for x in readings) else None,
            )
        )
    return max(sums, key=lambda each: (each.out_of_memory is not None, each.process or each.reserved))
