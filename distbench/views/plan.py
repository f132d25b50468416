"""A plan as lines for the terminal."""

from distbench.common.units import format_size
from distbench.results.meshes import describe_axes, describe_bytes, is_split
from distbench.results.plan import Plan
from distbench.views.table import describe_batch, describe_data, describe_run


def plan_lines(plan: Plan) -> list[str]:
    config, hardware = plan.config, plan.hardware
    rows = [("peak memory, worst rank", f"{format_size(plan.peak_memory_bytes):>11}  in {plan.peak_phase}")]
    rows += [(f"  {kind}", f"{format_size(size):>11}") for kind, size in plan.memory_breakdown.items()]
    if plan.reserved_memory_bytes:
        rows.append(("reserved by the allocator", f"{format_size(plan.reserved_memory_bytes):>11}  or more"))
    spare = plan.usable_memory_bytes - plan.peak_memory_bytes
    verdict = (
        f"yes, with {format_size(spare)} to spare" if plan.fits else f"NO, {format_size(-spare)} too much"
    )
    rows.append(("fits", f"{verdict} ({format_size(plan.usable_memory_bytes)} usable a rank)"))
    parts = describe_bytes(plan.collective_bytes)
    rows.append(
        ("communicated a step", f"{format_size(plan.communicated_bytes)}: {parts}" if parts else "nothing")
    )
    if is_split(plan.axes):
        rows += [("  by axis", describe_bytes(plan.axis_bytes))] if plan.axis_bytes else []
        rows += [
            ("mesh", describe_axes(plan.axes)),
            ("global batch", describe_batch(config, plan.world_size)),
        ]
    if plan.data and plan.data.examples:
        rows.append(("data", describe_data(plan.data)))
    for arm, speed in (("eager", plan.eager), ("compiled", plan.compiled)):
        if speed and speed.step_ms:
            rate = speed.tokens_per_s
            tokens = f"{rate:,.0f} tokens/s ({rate / plan.world_size:,.0f} a rank), " if rate else ""
            rows.append((f"estimated speed, {arm}", f"{tokens}{speed.step_ms:,.1f} ms a step"))
        elif speed:
            rows.append((f"estimated speed, {arm}", "unknown: the hardware lacks a rate that it needs"))
    notes = list(plan.notes)
    if plan.fits and (plan.reserved_memory_bytes or 0) > plan.usable_memory_bytes:
        notes.append("the allocator may have to free and retry, which slows steps down")
    if not plan.fits:
        notes.append("`distbench tune` with the same keys finds what would fit")
    recipe = f"tuned ({', '.join(plan.levers)})" if plan.levers else "stock"
    run = describe_run(config, plan.parameters, plan.trainable_parameters)
    return [
        f"{run}, on {plan.world_size} x {hardware['name']}",
        f"{config['parallel']['name']}, checkpointing {config['checkpointing']}, recipe {recipe}",
        "Every figure is an estimate from a step on fake tensors, and none is a measurement.",
        "",
        *(f"{label:<27}{text}" for label, text in rows),
        "",
        *(f"{'' if index else 'leaves out':<12}{text}" for index, text in enumerate(plan.leaves_out)),
        *(f"{'note':<12}{note}" for note in notes),
    ]
