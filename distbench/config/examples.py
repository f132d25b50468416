"""The examples that end each command's --help. tests/unit/test_docs.py parses them all."""

# What each does, and its arguments. Those that read results read what `run` and `sweep` here write.
EXAMPLES = {
    "run": {
        "a first try, on any machine": "model=llama size=tiny compile=aot_eager output_dir=outputs/before",
        "the same after an upgrade": "model=llama size=tiny compile=aot_eager output_dir=outputs/after",
        "with DDP in place of FSDP, and where a step's time goes": (
            "model=llama size=tiny compile=aot_eager parallel=ddp profile=true output_dir=outputs/ddp"
        ),
        "Llama 3 8B on a node of 8 H100s": "nproc=8 model=llama3_8b checkpointing=selective",
    },
    "sweep": {
        "which batch size is fastest; the same line again resumes": (
            "model=llama size=tiny compile=none batch_size=2,8 output_dir=outputs/batches"
        ),
        "check a grid and list its points, but run nothing": (
            "model=llama,t5 size=tiny parallel=fsdp,ddp repeats=3 --dry-run"
        ),
    },
    "submit": {
        "see what would be sent; this needs no SLURM": "nodes=2 gpus_per_node=8 model=llama --dry-run",
        "one job": "nodes=2 gpus_per_node=8 model=llama3_8b checkpointing=selective time=00:30:00",
        "how it scales, as job arrays": (
            "nodes=1,2,4 gpus_per_node=8 model=llama3_8b checkpointing=selective output_dir=outputs/scaling"
        ),
    },
    "plan": {
        "whether Llama 3 8B fits on 8 H100s, and how fast it is": (
            "model=llama3_8b world_size=8 hardware=h100 checkpointing=selective"
        ),
        "the hours and the cost of 10 billion tokens on 8, 16 or 64 of them": (
            "model=llama3_8b world_size=8,16,64 hardware=h100 checkpointing=full tokens=10B hardware.price=2"
        ),
        "the batch size that loads an A100, as JSON": "model=llama hardware=a100 batch_size=auto --json",
    },
    "probe": {
        "this machine, as hardware for `plan`": "name=mine output_dir=outputs/probe",
        "four nodes through SLURM": "nodes=4 gpus_per_node=8 time=10 name=ours output_dir=outputs/cluster",
    },
    "tune": {
        "a short search on this machine": (
            "model=llama size=tiny compile=none batch_size=2,8 model.wrap=auto recipe=stock max_runs=3"
        ),
        "rank settings for 64 H100s by their plans, which takes no GPU": (
            "model=llama3_8b world_size=64 hardware=h100 global_batch_size=256"
        ),
    },
    "export": {
        "a config for accelerate, with what it leaves out": (
            "model=llama3_8b world_size=8 hardware=h100 checkpointing=selective --to accelerate"
        ),
        "a script that trains with all of the tuned recipe": (
            "model=llama size=tiny recipe=tuned world_size=2 --to python"
        ),
    },
    "models": {"each model's size and default batch": "", "the same for a script": "--json"},
    "check": {
        "record the outcomes of a run or a sweep": "outputs/before --expected expected.csv --update",
        "hold results against them": "outputs/before --expected expected.csv",
    },
    "compare": {
        "whether anything got worse from one run or sweep to another": "outputs/before outputs/after",
        "the same as a pull-request comment": "outputs/before outputs/after --markdown",
        "where they differ in a setting on purpose": "outputs/before outputs/ddp --across parallel",
    },
    "report": {
        "a sweep as a page, in report/report.html": "outputs/batches --out report",
        "several runs or sweeps side by side": "outputs/before outputs/ddp --out report",
    },
    "log": {
        "store runs for `wandb sync`; this needs no login": "outputs/batches --offline",
        "send a sweep that ran without a network": "outputs/batches --project distbench",
    },
    "dashboard": {
        "a view of one sweep, after `wandb login`": "outputs/batches",
        "a view with a name of your own": "outputs/batches --project distbench --name batch-sizes",
    },
}


def examples_of(*commands: str, most: int | None = None) -> str:
    """Lines to paste into a shell, under a heading. Empty if no command has any."""
    lines = [
        f"# {purpose}\ndistbench {command} {arguments}".rstrip()
        for command in commands
        for purpose, arguments in list(EXAMPLES.get(command, {}).items())[:most]
    ]
    return "\n".join(["examples:", *lines]) if lines else ""
