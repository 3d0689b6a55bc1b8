"""The job's own counters in a checkpoint. The keys are part of the format, and the attributes may change."""

from collections.abc import Mapping
from typing import Any

from hvdrl.base.state import JobState
from hvdrl.data.seeds import Seeds
from hvdrl.report.reports import Reports
from hvdrl.report.run import SpooledRun
from hvdrl.resume.script import Notes
from hvdrl.resume.states import Attributes
from hvdrl.sync.engine import Engine


def stored(
    state: JobState, reports: Reports, engine: Engine | None, seeds: Seeds | None
) -> dict[str, Attributes]:
    """Each entry maps a key in the checkpoint to the attribute that holds its value."""
    training = reports.run.training
    counters = {
        "job": Attributes(state, {"steps": "steps"}),
        "turns": Attributes(state, {"turns": "turns"}),
        "episodes": Attributes(training, {"total_steps": "total_steps", "total_episodes": "total_episodes"}),
        "speed": Attributes(training, {"samples_seen": "samples_seen"}),
    }
    if seeds:
        counters["seeds"] = Attributes(seeds, {"fresh": "fresh_count", "draws": "draws"})
        counters["given"] = Attributes(seeds.given, {"in_training": "in_training"})
    if engine:
        counters["engine"] = Attributes(engine, {"built_at": "newest_optimizer_step"})
        counters["untrained"] = Attributes(engine.reviews.untrained, {"merged": "merged"})
    if isinstance(reports.run, SpooledRun):
        counters["run"] = Attributes(training, {"next_steps": "next_steps"})
        counters["shifts"] = Attributes(training, {"shifts": "shifts"})
        counters["axis"] = Attributes(training, {"logged_step": "logged_step", "by_turns": "by_turns"})
    return counters


def notes(engine: Engine | None, seeds: Seeds | None) -> Notes:
    """What the job knows of some of the script's objects."""
    found = {name: list(owners.items()) for name, owners in _noted(seeds).items()}
    return found | {"remotes": engine.replicas.statistics.remote_bases() if engine else []}


def take_notes(stored: Notes, things: Mapping[str, Any], engine: Engine | None, seeds: Seeds | None) -> None:
    """A collective. A checkpoint has been loaded into these things."""
    for name, owners in _noted(seeds).items():
        for owner, value in stored.get(name, ()):
            owners[owner] = value
    if engine:
        statistics = engine.replicas.statistics
        statistics.track(things)
        statistics.rebase(things)
        for envs, bases in stored.get("remotes", ()):
            statistics.resume_remotes(envs, bases)


def _noted(seeds: Seeds | None) -> dict[str, Any]:
    return {"seeded": seeds.fresh_owners, "alike": seeds.alike_envs} if seeds else {}
