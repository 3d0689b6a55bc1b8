"""The job's own counters in a checkpoint. The keys are part of the format, and the attributes may change."""

from hvdrl.base.state import JobState
from hvdrl.data.seeds import Seeds
from hvdrl.report.reports import Reports
from hvdrl.report.run import SpooledRun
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
        counters["axis"] = Attributes(training, {"logged_step": "logged_step", "by_turns": "by_turns"})
    return counters
