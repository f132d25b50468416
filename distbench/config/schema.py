"""The keys of a run and their types. rules.py refuses the combinations that cannot work."""

from dataclasses import dataclass, field, fields, is_dataclass
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, ValidationError

from distbench.config.limits import MAX_GRAD_ACCUM, MAX_LORA_RANK, MAX_PATTERN_LENGTH, MAX_PATTERNS, MAX_STEPS
from distbench.config.strategies import STRATEGIES, Traits
from distbench.errors import BadInput, unknown

DEFAULT_STEPS = 6
MAX_WRAP_PARAMETERS = 10**12
DEFAULT_LEARNING_RATE = 1e-4  # as in conf/config.yaml
# "3" is a number as people type it, but true is not 1.
_NO_FLAG = BeforeValidator(lambda value: str(value) if isinstance(value, bool) else value)
Whole = Annotated[int, _NO_FLAG]
Real = Annotated[float, _NO_FLAG]
Count = Annotated[Whole, Field(gt=0, le=2**24)]
# One pattern needs no brackets, and null is none.
Patterns = Annotated[
    list[Annotated[str, Field(min_length=1, max_length=MAX_PATTERN_LENGTH)]],
    BeforeValidator(lambda value: value if isinstance(value, list) else [] if value is None else [value]),
    Field(max_length=MAX_PATTERNS),
]
ZeroIsOff = AfterValidator(lambda value: value or None)  # as in transformers' Trainer
Token = Annotated[Whole, Field(ge=0)]
Kind = Literal[
    "causal_lm",
    "masked_lm",
    "seq2seq_lm",
    "speech_seq2seq",
    "audio_classification",
    "image_text",
    "diffusion",
    "image_classification",
    "image_text_to_text",
]
TEXT_KINDS = ("causal_lm", "masked_lm", "seq2seq_lm")
GENERATING_KINDS = ("causal_lm", "seq2seq_lm", "speech_seq2seq")
EXPORTED = ("aoti", "onnx")
# Back ends with a runtime and an allocator of their own. They neither train nor shard.
FOREIGN = (*EXPORTED, "xla")
CUDA_GRAPH_MODES = ("reduce-overhead", "max-autotune")
WRAP_POLICIES = ("auto", "size", "root")
DEGREES = ("tensor", "context", "expert")  # keys of `parallel`, and the names of their axes


class Schema:
    __pydantic_config__ = ConfigDict(extra="forbid", coerce_numbers_to_str=True, allow_inf_nan=False)


@dataclass(frozen=True)
class ModelConfig(Schema):
    name: str
    architecture: str | None = None  # a class of transformers
    hub: str | None = None
    revision: str | None = None  # a branch, tag or commit of the hub
    pretrained: bool = False
    trust_remote_code: bool = False
    build: str | None = None
    batch: str | None = None
    kind: Kind | None = None
    wrap: str | list[str] = "auto"
    wrap_min_parameters: Annotated[Whole, Field(gt=0, le=MAX_WRAP_PARAMETERS)] = 100_000
    torchbench: str | None = None  # the same architecture's name there
    eager_methods: list[str] = field(default_factory=list)  # Class.method names that dynamo must not trace
    eager_random: bool = False  # compiled code must draw the same random numbers as eager code
    min_seq_len: Count = 1
    max_seq_len: Count | None = None  # for rotary positions that are published to reach beyond the config's
    fixed_length: bool = False  # the architecture takes no other seq_len than its own
    config: dict[str, Any] = field(default_factory=dict)
    room_for_image: bool = False  # seq_len is only a default, and grows if an image needs more
    freeze: Patterns = field(default_factory=list)  # of parameter names
    # The style by the pattern of a path, in place of the plan that transformers has for parallel.tensor.
    tensor_plan: Annotated[dict[str, str], Field(max_length=MAX_PATTERNS)] = field(default_factory=dict)

    @property
    def label(self) -> str:
        """How a message names the model."""
        return self.hub or f"model={self.name}"


@dataclass(frozen=True)
class LoraConfig(Schema):
    rank: Annotated[Annotated[Whole, Field(ge=0, le=MAX_LORA_RANK)] | None, ZeroIsOff] = None
    alpha: Annotated[float, Field(gt=0, le=10**6)] | None = None
    targets: Patterns = field(default_factory=list)  # none means the linear layers of the blocks
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0

    @property
    def uses_default_targets(self) -> bool:
        return self.targets in ([], ["all-linear"])  # peft's word for them

    @property
    def scaled_alpha(self) -> float:
        """Unless it is given, it follows the rank, so that the update is always scaled by 2."""
        return self.alpha or 2 * (self.rank or 0)


@dataclass(frozen=True)
class ParallelConfig(Schema):
    name: Literal[tuple(STRATEGIES)]  # type: ignore[valid-type]
    reshard_after_forward: bool = True
    replicate: Count | None = None
    cpu_offload: bool = False
    sync_micro_steps: bool = True
    find_unused_parameters: bool = False
    tensor: Count = 1
    context: Count = 1
    expert: Count = 1
    sequence: bool = True  # tensor ranks also share out the tokens between their layers

    @property
    def traits(self) -> Traits:
        return STRATEGIES[self.name]

    @property
    def degrees(self) -> dict[str, int]:
        """Those above 1, by axis."""
        return {axis: getattr(self, axis) for axis in DEGREES if getattr(self, axis) > 1}

    @property
    def ranks_a_batch(self) -> int:
        """How many ranks work on one batch. Expert ranks each have their own."""
        return self.tensor * self.context


@dataclass(frozen=True)
class CompileConfig(Schema):
    name: str
    scope: Literal["block", "model"] = "block"
    mode: Literal["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"] = "default"
    dynamic: bool = False
    freezing: bool = False
    cpp_wrapper: bool = False
    decompose_mm: bool | None = None  # None is resolved by the task and the device
    cache: Literal["warm", "cold"] = "warm"


@dataclass(frozen=True)
class TunedConfig(Schema):
    """The levers of recipe=tuned. None switches one on wherever it can act, unless `others` is false."""

    chunked_loss: bool | None = None
    compiled_loss: bool | None = None
    fused_optimizer: bool | None = None
    end_units: bool | None = None
    keep_last_block: bool | None = None
    keep_memory: bool | None = None
    shared_memory: bool | None = None
    labelled_only: bool | None = None
    padded_head: bool | None = None
    recompute_pointwise: bool | None = None
    optimizer_in_backward: bool | None = None
    keep_gathered: bool | None = None
    direct_collectives: bool | None = None
    others: bool = True


LEVERS = tuple(entry.name for entry in fields(TunedConfig) if entry.name != "others")


@dataclass(frozen=True)
class GenerateConfig(Schema):
    """None leaves a setting to transformers, or a token to the model."""

    max_new_tokens: Annotated[Whole, Field(gt=0, le=MAX_STEPS)] = 32
    num_beams: Annotated[Whole, Field(gt=0, le=1024)] = 1
    num_return_sequences: Annotated[Whole, Field(gt=0, le=1024)] = 1
    do_sample: bool | None = None
    temperature: Annotated[float, Field(gt=0)] | None = None
    top_k: Annotated[Whole, Field(ge=0)] | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Field(gt=0)] | None = None
    eos_token_id: Token | Annotated[list[Token], Field(min_length=1)] | None = None

    @property
    def shapes_sampling(self) -> bool:
        return (self.temperature, self.top_k, self.top_p) != (None, None, None)

    @property
    def samples(self) -> bool:
        return self.shapes_sampling if self.do_sample is None else self.do_sample


@dataclass(frozen=True)
class WandbConfig(Schema):
    mode: Literal["auto", "online", "offline", "disabled"]
    project: str | None
    entity: str | None
    group: str | None
    name: str | None
    tags: list[str]


@dataclass(frozen=True)
class Config(Schema):
    """conf/config.yaml holds the defaults of the fields that have none here."""

    model: ModelConfig
    parallel: ParallelConfig
    compile: CompileConfig
    size: Literal["full", "tiny"]
    task: Literal["train", "infer", "generate"]
    device: Literal["auto", "cpu", "cuda", "mps"]
    precision: Literal["auto", "fp32", "bf16", "fp16", "amp", "fp8"]
    recipe: Literal["stock", "tuned"]
    batch_size: Count | Literal["auto"]
    seq_len: Count
    grad_accum: Annotated[Whole, Field(gt=0, le=MAX_GRAD_ACCUM)]
    checkpointing: Literal["none", "full", "selective", "alternate"]
    optimizer: Literal["adamw", "sgd"]
    learning_rate: Annotated[float, Field(gt=0)]
    data: str
    steps: Annotated[Whole, Field(gt=0, le=MAX_STEPS)]
    warmup: Annotated[Whole, Field(ge=0, le=MAX_STEPS)]
    seed: Annotated[Whole, Field(ge=0, lt=2**63)]
    timeout: Annotated[float, Field(gt=0, le=10**7)]
    profile: bool
    accuracy: Literal[True, False, "only"]
    reference_memory: str | None
    output_dir: str | None
    wandb: WandbConfig
    generate: GenerateConfig = GenerateConfig()
    tuned: TunedConfig = TunedConfig()
    min_seconds: Annotated[float, Field(ge=0, le=3600)] | None = 0  # None is resolved by the device
    peak_tflops: Annotated[float, Field(gt=0)] | None = None
    allow_unused_keys: bool = False
    diagnose: bool = True
    packing: Literal["auto", "stream", "pad", "pack"] = "auto"
    attention: str = "auto"  # or an implementation of transformers
    lora: LoraConfig = field(default_factory=LoraConfig)
    max_grad_norm: Annotated[Annotated[Real, Field(ge=0)] | None, ZeroIsOff] = None
    routing: Literal["learned", "balanced"] = "learned"
    checkpoint_share: Annotated[Real, Field(gt=0, le=1)] = 1.0

    @property
    def rows(self) -> int:
        """The batch size, once `auto` has been resolved."""
        assert self.batch_size != "auto"
        return self.batch_size

    @property
    def trains(self) -> bool:
        return self.task == "train"

    @property
    def generates(self) -> bool:
        return self.task == "generate"

    @property
    def arms(self) -> tuple[str, ...]:
        return ("eager",) if self.compile.name == "none" else ("eager", "compiled")

    @property
    def lengths(self) -> list[int]:
        """The lengths that successive steps cycle through, longest first."""
        length = self.seq_len
        return [length, length * 3 // 4, length // 2] if self.compile.dynamic else [length]


def known_keys(schema: Any = Config, prefix: str = "") -> list[str]:
    """Every dotted key that a command line may set, apart from those below model.config."""
    keys = []
    for entry in fields(schema):
        keys.append(prefix + entry.name)
        if is_dataclass(entry.type):
            keys += known_keys(entry.type, f"{prefix}{entry.name}.")
    return keys


def unknown_key(key: str) -> BadInput:
    group = key.rpartition(".")[0]
    siblings = [name for name in known_keys() if name.rpartition(".")[0] == group]
    return unknown("key", key, siblings or known_keys())


def explain(error: ValidationError, prefix: str = "") -> BadInput:
    problem = error.errors()[0]
    # Where a key has several types, the name of the one that failed follows it.
    key = prefix + ".".join(str(part) for part in problem["loc"][:2] if "[" not in str(part))
    if problem["type"] == "unexpected_keyword_argument":
        return unknown_key(key)
    if problem["type"] == "missing":
        return BadInput(f"{key} is not set")
    if problem["type"] == "less_than_equal" and isinstance(limit := problem["ctx"]["le"], int) and limit > 1:
        return BadInput(f"{key}={problem['input']!r:.80} is beyond the limit of {limit:,}")
    return BadInput(f"{key}={problem['input']!r:.80}: {problem['msg'].replace('Input should', 'it must')}")
