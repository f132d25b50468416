"""The fields of result.json. docs/results.md describes them. An unknown figure is None, never 0."""

from dataclasses import dataclass, field
from typing import Any, Literal

SCHEMA_VERSION = 1

Status = Literal[
    "pass",
    "unchecked",
    "fail_accuracy",
    "eager_two_runs_differ",
    "model_fail_to_load",
    "eager_fail_to_run",
    "fail_to_run",
    "OOM",
    "timeout",
    "killed",
    "invalid",
    "running",
]
GOOD_STATUSES = ("pass", "unchecked")
REDUCED_PASS = "pass (reduced check)"
Stage = Literal["sharding", "compiling", "checkpointing", "recipe", "optimizer", "step"]
# The parts of a traced step, and what a reader calls each. Together they are the whole step.
STEP_PARTS = {
    "products": "matrix products",
    "attention": "attention",
    "elementwise": "element-wise work",
    "communication": "exposed communication",
    "idle": "idle time",
}


@dataclass
class Failure:
    rank: int | None
    message: str
    phase: str | None = None
    traceback: str | None = None


@dataclass
class ModelFacts:
    name: str
    parameters: int | None = None
    trainable_parameters: int | None = None
    architecture: str | None = None
    revision: str | None = None  # the hub's commit
    token_unit: str | None = None  # what tokens_per_step counts
    changes: list[str] = field(default_factory=list)  # how the model differs from what its library builds
    idle_parameters: int | None = None  # those that no step reads, on any rank
    idle_modules: list[str] = field(default_factory=list)  # the outermost paths that hold them


@dataclass
class DataFacts:
    format: str  # plain, text, messages or prompt_completion
    packing: str  # never auto
    examples: int | None = None  # that rank 0 read, of which the next two are parts
    cut_examples: int | None = None
    left_out_examples: int | None = None  # since they have no label within seq_len
    first_step_examples: int | None = None  # of all ranks; quality.first_loss is theirs
    padding_share: float | None = None  # of all positions
    labelled_share: float | None = None  # of the real tokens


@dataclass
class Sharding:
    strategy: str
    world_size: int
    units: int
    local_parameters: int
    mesh: list[int] | None = None
    unit_classes: dict[str, int] = field(default_factory=dict)
    # The sizes of dp_replicate, dp_shard, context, tensor and expert, where the model has them. The last is a
    # part of dp_shard, and the product of the others is world_size. Older releases left it empty.
    axes: dict[str, int] = field(default_factory=dict)
    axis_bytes: dict[str, int] | None = None  # that a rank communicates in a step
    sequence_parallel: bool = False
    loss_parallel: bool = False


@dataclass
class ExpertLoad:
    """The tokens of one untimed step, over those of an even share, in the layer where that is most."""

    routing: Literal["learned", "balanced"]
    busiest_expert: float
    busiest_rank: float | None  # None without parallel.expert


@dataclass
class CudaGraphs:
    recordings: int  # before the timed steps
    replays: int  # in the timed steps, on the rank with the fewest
    skips: int  # graphs that torch ran without
    skip_reasons: dict[str, int]


@dataclass
class Compilation:
    backend: str
    scope: str
    seconds: float | None
    graphs: int
    graph_breaks: int
    graph_break_reasons: dict[str, int]
    recompiles: int = 0  # after warm-up
    calls_captured: int | None = None
    cache_hits: int | None = None
    cache_misses: int | None = None
    cuda_graphs: CudaGraphs | None = None
    graph_break_lines: dict[str, str] = field(default_factory=dict)  # the reason by FILE:LINE


@dataclass
class RankFigures:
    rank: int
    step_ms: float | None = None
    samples_ms: list[float] = field(default_factory=list)
    peak_memory_bytes: int | None = None
    reserved_memory_bytes: int | None = None
    alloc_retries: int | None = None


@dataclass
class StepProfile:
    """Where one traced step went on the slowest rank."""

    slowest_rank: int
    step_ms: float
    forward_ms: float
    backward_ms: float | None
    optimizer_ms: float | None
    exposed_communication_ms: float
    communicated_bytes: int
    collective_bytes: dict[str, int]
    parts_ms: dict[str, float] = field(default_factory=dict)  # by the keys of STEP_PARTS


@dataclass
class Arm:
    step_ms: float | None = None
    samples_ms: list[float] = field(default_factory=list)
    losses: list[float | None] = field(default_factory=list)
    grad_norms: list[float | None] = field(default_factory=list)  # before clipping, with max_grad_norm
    tokens_per_step: int | float | None = None
    tokens_per_s: float | None = None
    sequences_per_s: float | None = None
    ttft_ms: float | None = None
    decode_tokens_per_s: float | None = None
    token_latency_ms: dict[str, float] | None = None
    flops_per_step: int | float | None = None
    mfu: float | None = None
    peak_memory_bytes: int | None = None
    reserved_memory_bytes: int | None = None
    alloc_retries: int | None = None
    memory_breakdown: dict[str, int] | None = None
    compiled_calls: int | None = None  # graph executions in the timed steps, on the rank with the fewest
    skipped_steps: int | None = None  # timed steps whose update the loss scaler dropped
    ranks: list[RankFigures] = field(default_factory=list)
    profile: StepProfile | None = None


@dataclass
class Peak:
    """The denominator of MFU."""

    flops_per_s: float  # all ranks together
    source: Literal["datasheet", "measured", "given"]


@dataclass
class Worst:
    tensor: str
    arm: str
    rank: int
    measure: str
    error: float | None  # None if it is not finite
    allowance: float | None
    against: str | None = None  # what the tensor was held against


@dataclass
class Accuracy:
    status: Literal["pass", "unchecked", "fail_accuracy", "eager_two_runs_differ"]
    scope: Literal["full", "reduced"] | None = None
    tensors: int | None = None
    worst: Worst | None = None
    stage: Stage | None = None
    failed_tensors: int | None = None
    baseline_error: float | None = None
    tokens_matching: int | None = None
    tokens_compared: int | None = None
    timed_tensors: int | None = None  # compared between the arms, on the timed graphs
    timed_noise: float | None = None
    checked: list[str] = field(default_factory=list)
    not_checked: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


@dataclass
class Quality:
    first_loss: float | None = None
    last_loss: float | None = None
    token_accuracy: float | None = None
    sample: dict[str, str] | None = None  # a prompt and its generated text


@dataclass
class Bottleneck:
    """One reason why a run is slow."""

    cause: str  # a fixed name, for scripts
    evidence: str
    remedy: str  # what to try

    @property
    def sentence(self) -> str:
        return f"{self.evidence}; {self.remedy}"


@dataclass
class Recording:
    """What only a user's own job has. Its figures are of all the steps after warm-up, and not of a sample."""

    steps: int = 0
    ranks: int = 0  # that reported
    data_wait_ms: float | None = None  # between two steps, in the mean, on the rank that waits longest
    data_wait_share: float | None = None  # of that rank's time
    overall_tokens_per_s: float | None = None  # of all ranks, with the waiting


@dataclass
class WandbRun:
    mode: Literal["online", "offline", "failed"]
    id: str | None = None
    url: str | None = None
    directory: str | None = None
    message: str | None = None
    setup: str | None = None  # the label by which dashboards group it; older releases logged none


@dataclass
class Owner:
    """The process that writes a record, so that a reader can tell whether `running` is still true."""

    machine: str  # within it, pid means this process
    pid: int
    created: float
    slurm_job: str | None = None


@dataclass(kw_only=True)
class Result:
    schema_version: int = SCHEMA_VERSION
    status: Status = "running"
    phase: str | None = None  # what it is doing, while it is running
    error: Failure | None = None
    started: str | None = None
    seconds: float | None = None
    arguments: list[str] = field(default_factory=list)  # the command line as typed
    config: dict[str, Any]
    environment: dict[str, Any] = field(default_factory=dict)
    model: ModelFacts
    chosen: list[str] = field(default_factory=list)  # the keys whose values a plan chose
    digests: dict[str, str] = field(default_factory=dict)  # of the data and of the model's source
    levers: list[str] = field(default_factory=list)  # those of recipe=tuned that acted
    data: DataFacts | None = None  # None for synthetic data
    attention: str | None = None  # the implementation of transformers that ran
    sharding: Sharding | None = None
    expert_load: ExpertLoad | None = None
    compile: Compilation | None = None
    attention_kernels: list[str] | None = None  # that torch chose in the eager arm
    seq_lens: list[int] | None = None  # the lengths that the timed steps cycle through
    eager: Arm | None = None
    compiled: Arm | None = None
    speedup: float | None = None
    speedup_ci: list[float] | None = None
    compression_ratio: float | None = None
    sharding_ratio: float | None = None
    peak: Peak | None = None
    accuracy: Accuracy | None = None
    quality: Quality = field(default_factory=Quality)
    recording: Recording | None = None  # None for a benchmark
    findings: list[Bottleneck] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    wandb: WandbRun | None = None
    owner: Owner | None = None

    @property
    def verdict(self) -> str:
        """The status as it is shown, so that a reduced check never reads like a full one."""
        reduced = self.status == "pass" and self.accuracy and self.accuracy.scope == "reduced"
        return REDUCED_PASS if reduced else self.status

    @property
    def main_arm(self) -> Arm | None:
        """The arm by which runs are ordered."""
        return self.compiled or self.eager

    @property
    def other_notes(self) -> list[str]:
        """The notes that do not repeat a finding."""
        said = {finding.sentence for finding in self.findings}
        return [note for note in self.notes if note not in said]

    def arms(self) -> dict[str, Arm]:
        """The arms that have figures, by name."""
        return {name: arm for name, arm in (("eager", self.eager), ("compiled", self.compiled)) if arm}
