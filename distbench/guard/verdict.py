"""From what the ranks reported to the status of the run, and the rank at fault."""

from dataclasses import dataclass, field

from distbench.guard.causes import explain_death, explain_hang
from distbench.guard.wire import Message
from distbench.results.record import Failure, Status

_MOST_STACKS = 8


@dataclass
class Evidence:
    world_size: int
    joined: set[int] = field(default_factory=set)
    done: set[int] = field(default_factory=set)
    phases: dict[int, str] = field(default_factory=dict)
    endings: list[Message] = field(default_factory=list)  # in the order of arrival
    answers: dict[int, Message] = field(default_factory=dict)  # to the order to stop
    overdue: str | None = None
    written_view: str | None = None  # an FSDP unit whose output the model overwrote

    def ended(self, *kinds: str) -> set[int]:
        return {ending["rank"] for ending in self.endings if ending["kind"] in kinds}

    def silent(self) -> set[int]:
        return self.joined - self.answers.keys() - self.ended("vanished")

    def phase(self, rank: int | None) -> str:
        return self.phases.get(rank or 0, "starting")


def diagnose(evidence: Evidence) -> tuple[Status, Failure] | None:
    """The status and the failure of the run. None if it finished, so that its own status stands."""
    if len(evidence.done) == evidence.world_size and 0 in evidence.answers:
        return None
    if evidence.overdue:
        return "timeout", _hang(evidence)
    signalled = evidence.ended("signalled")
    # A death makes peers fail and torchrun signal them, so it is the cause, unless it was itself an effect:
    # of the rank's own error, or of a signal that reached the watchdog too, as scancel's does.
    explained = signalled | evidence.ended("failed")
    deaths = [e for e in evidence.endings if e["kind"] == "vanished" and e["rank"] not in explained]
    if deaths and None not in signalled:
        rank, last_words = deaths[0]["rank"], deaths[0]["last_words"]
        message = explain_death(last_words, evidence.written_view)
        return "killed", Failure(rank, message, evidence.phase(rank), last_words or None)
    first = next((ending for ending in evidence.endings if ending["kind"] != "vanished"), None)
    if first is None:
        return "killed", Failure(0, "did not hand over its record", evidence.phase(0))
    if first["kind"] == "signalled":
        rank = first["rank"] if len(signalled) == 1 and len(evidence.joined) > 1 else None
        return "killed", Failure(rank, first["message"], evidence.phase(rank))
    alike = [
        ending
        for ending in evidence.endings
        if ending["kind"] == "failed" and ending["failure"]["message"] == first["failure"]["message"]
    ]
    lowest = min(alike, key=lambda ending: ending["rank"])
    return lowest["status"], Failure(**lowest["failure"])


def _hang(evidence: Evidence) -> Failure:
    answers = evidence.answers
    # Ranks that wait for a peer do so inside torch.
    elsewhere = sorted(rank for rank in answers.keys() - evidence.done if not answers[rank]["in_torch"])
    rank = None
    if silent := evidence.silent():
        rank = min(silent) if len(silent) == 1 else None
        reason = f"no answer from rank {', '.join(map(str, sorted(silent)[:_MOST_STACKS]))}"
    elif len(evidence.joined) < evidence.world_size:
        reason = f"the {evidence.world_size} ranks never all joined"
    elif len(elsewhere) == 1 or evidence.world_size == 1:
        rank = elsewhere[0] if elsewhere else 0
        reason = "error.traceback shows where it stands"
    else:
        reason = "error.traceback shows where the ranks stand"
        if not elsewhere:
            reason = explain_hang(reason, [answer["stack"] for answer in answers.values()])
    shown = [*elsewhere, *sorted(answers.keys() - set(elsewhere))][:_MOST_STACKS]
    stacks = "\n".join(f"rank {each}:\n{answers[each]['stack']}" for each in shown)
    return Failure(rank, f"{evidence.overdue}; {reason}", evidence.phase(rank), stacks or None)
