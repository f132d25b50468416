"""What a measured run tells of the speed of another: by how much the plan of the run itself was off."""

from dataclasses import asdict, replace
from statistics import geometric_mean

from distbench.config.hardware import Calibration, Hardware, is_device
from distbench.config.keys import Role
from distbench.config.schema import LEVERS, Config
from distbench.errors import BadInput
from distbench.plan.doubts import shares
from distbench.plan.estimate import planned_arms, planned_step
from distbench.plan.kernels import RateUnknown
from distbench.plan.speed import ATTENTION, PRODUCTS, time_step
from distbench.plan.step import Step
from distbench.results.health import is_emulated
from distbench.results.origin import Origin
from distbench.results.setups import flatten

# The share of a step that must move with a kind of work, for the step to say anything of that kind.
_SEEN = 0.03
_DOMINANT = 0.5  # of the products and attention together, in a run of another model
_MOST_ERROR = 100  # a run that is so many times off its plan was not doing what the plan does
_MOST_CORRECTION = 1000.0


def calibrate(origin: Origin, measured: Config, planned: Config, hardware: Hardware) -> Calibration:
    """`measured` is the run's config. `hardware` is what is planned for, as the run's ranks would see it."""
    run = f"the run {origin.path}"
    if obstacle := _obstacle(origin, hardware):
        return Calibration(f"{run} gives only its settings, since {obstacle}")
    try:
        step = planned_step(
            _with_its_levers(measured, origin), _as_in_run(hardware, origin), origin.world_size or 1
        )
        seconds = _measured_seconds(origin, measured)
        errors = {arm: time_step(step, hardware, arm).seconds / each for arm, each in seconds.items()}
    except RateUnknown:
        return Calibration(f"{run} gives only its settings, since the hardware lacks a rate")
    except BadInput as error:
        return Calibration(f"{run} gives only its settings, since its own plan fails: {error}")
    if not all(1 / _MOST_ERROR < error < _MOST_ERROR for error in errors.values()):
        return Calibration(
            f"{run} gives only its settings, since it is over {_MOST_ERROR} times off its plan"
        )
    off = ", ".join(f"{1 / error - 1:+.0%} {arm}" for arm, error in errors.items())
    if _model_of(measured) == _model_of(planned):
        slower = {arm: fit_to_run(step, hardware, arm, each) for arm, each in seconds.items()}
        spent = {arm: shares(time_step(step, hardware, arm, each)) for arm, each in slower.items()}
        told = f"{run} of this model on {origin.world_size} rank(s), which corrects the plan's time by {off}"
        return Calibration(told + _limits(origin), slower, spent)
    slower = {
        arm: {
            kind: factor for kind, factor in fit_to_run(step, hardware, arm, each).items() if _is_rate(kind)
        }
        for arm, each in seconds.items()
        if sum(share for kind, share in shares(time_step(step, hardware, arm)).items() if _is_rate(kind))
        >= _DOMINANT
    }
    if not slower:
        cause = "it is of another model, and products and attention took too little of it to tell their rates"
        return Calibration(f"{run} gives only its settings, since {cause}")
    told = f"{run} is of another model, so it corrects only the rates of products and attention, by {off}"
    return Calibration(f"{told}, and does not narrow the range", slower)


def _with_its_levers(measured: Config, origin: Origin) -> Config:
    """The same keys may switch on more levers now than in the release that made the run."""
    idle = {lever: False for lever in LEVERS if lever not in origin.result.levers}
    return replace(measured, tuned=replace(measured.tuned, **idle)) if origin.result.levers else measured


def fit_to_run(step: Step, hardware: Hardware, arm: str, seconds: float) -> dict[str, float]:
    """One factor, for the kinds of work that this step depends on, with which it takes that long.

    A run that waited for its launches says nothing of products, and one on a node nothing of the network.
    """
    timing = time_step(step, hardware, arm)
    moves = {
        kind: time_step(step, hardware, arm, {kind: 1.1}).seconds / timing.seconds for kind in timing.kinds
    }
    kinds = [kind for kind, moved in moves.items() if moved - 1 >= 0.1 * _SEEN]
    factor = _solve(step, hardware, arm, seconds, kinds)
    if time_step(step, hardware, arm, dict.fromkeys(kinds, factor)).seconds > 1.01 * seconds:
        kinds = list(timing.kinds)  # the run was faster than the plan's other work alone
        factor = _solve(step, hardware, arm, seconds, kinds)
    return dict.fromkeys(kinds, factor)


def _solve(step: Step, hardware: Hardware, arm: str, seconds: float, kinds: list[str]) -> float:
    low, high = 1 / _MOST_CORRECTION, _MOST_CORRECTION
    while high / low > 1.0001:
        middle = (low * high) ** 0.5
        too_long = time_step(step, hardware, arm, dict.fromkeys(kinds, middle)).seconds > seconds
        low, high = (low, middle) if too_long else (middle, high)
    return high


def _is_rate(kind: str) -> bool:
    return kind in (*PRODUCTS, *ATTENTION)


def _obstacle(origin: Origin, hardware: Hardware) -> str | None:
    result = origin.result
    devices = " and ".join(origin.devices) or "an unknown device"
    if result.recording:
        return "it is a recording of another loop than the one that is planned"
    if not origin.is_good:
        return f"its status is {result.status}"
    if not (result.eager and result.eager.step_ms):
        return "it timed nothing"
    if is_emulated(result.config):
        return "its float8 was emulated"
    if result.seq_lens and len(set(result.seq_lens)) > 1:
        return "its steps differed in length"
    if not (hardware.matches or hardware.device_name):
        return (
            f"hardware={hardware.name} names no device; if it is {devices}, set hardware.device_name to that"
        )
    if len(origin.devices) != 1 or not is_device(hardware, origin.devices[0]):
        return f"it ran on {devices}, which is not {hardware.name}"
    return None


def _as_in_run(hardware: Hardware, origin: Origin) -> Hardware:
    return replace(hardware, gpus_per_node=(origin.world_size or 1) // origin.nodes)


def _measured_seconds(origin: Origin, config: Config) -> dict[str, float]:
    """Of the arms that a plan has, over the launches."""
    arms = {name: [result.arms().get(name) for result in origin.results] for name in planned_arms(config)}
    times = {name: [arm.step_ms / 1000 for arm in each if arm and arm.step_ms] for name, each in arms.items()}
    return {name: geometric_mean(each) for name, each in times.items() if each}


def _model_of(config: Config) -> dict[str, object]:
    settings = flatten(asdict(config))
    keys = tuple(f"{key}." for key in (*Role.ARCHITECTURE.keys, "task"))
    return {key: value for key, value in settings.items() if f"{key}.".startswith(keys)}


def _limits(origin: Origin) -> str:
    said = ["it says nothing of the network"] * (
        origin.nodes == 1 and origin.result.config["device"] != "cpu"
    )
    if any(finding.cause == "straggler" for result in origin.results for finding in result.findings):
        said.append("it had a straggler, which the plan now assumes too")
    return "".join(f"; {text}" for text in said)
