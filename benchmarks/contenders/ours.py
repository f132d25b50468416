"""distbench's own steps, through the code that times them in a run: ours.py KEY=VALUE ..."""

import sys

from in_ranks import make_stepper, step_cost
from serve import serve

from distbench.compile.compiler import compiling
from distbench.config.compose import load_config
from distbench.measure.flops import count_step
from distbench.measure.peak import find_peak
from distbench.recipe.apply import tuned_process
from distbench.runtime.ranks import join


def main(overrides: list[str]) -> None:
    config = load_config(overrides)
    ranks = join(config.device, config.timeout)
    with compiling(config.compile, config.model.config["num_hidden_layers"]) as compiler:
        stepper = make_stepper(overrides, ranks, compiler)
        with tuned_process(stepper.workload.recipe):
            serve(
                {
                    "step": lambda: tuple(step_cost(stepper)),
                    "world_size": lambda: ranks.world_size,
                    "flops": lambda: count_step(stepper, config.seq_len).flops,
                    "peak": lambda: find_peak(ranks, stepper.workload.precision.products).flops_per_s,
                }
            )


if __name__ == "__main__":
    main(sys.argv[1:])
