"""The typed config, and every refusal that needs neither torch nor the model."""

from dataclasses import dataclass, field, fields, is_dataclass
from functools import cache
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field, TypeAdapter, ValidationError

from distbench.common.units import parse_size
from distbench.errors import BadInput, unknown

MAX_STEPS = 100_000
# "3" is a number as people type it, but true is not 1.
Whole = Annotated[int, BeforeValidator(lambda value: str(value) if isinstance(value, bool) else value)]
Count = Annotated[Whole, Field(gt=0, le=2**24)]
Token = Annotated[Whole, Field(ge=0)]
Kind = Literal[
    "causal_lm",
    "masked_lm",
    "seq2seq_lm",
    "speech_seq2seq",
    "audio_classification",
    "image_text",
    "diffusion",
]
TEXT_KINDS = ("causal_lm", "masked_lm", "seq2seq_lm")
GENERATING_KINDS = ("causal_lm", "seq2seq_lm", "speech_seq2seq")
SHARDED = ("fsdp", "hsdp", "fsdp1")
EXPORTED = ("aoti", "onnx")
# Back ends with a runtime and an allocator of their own. They neither train nor shard.
FOREIGN = (*EXPORTED, "xla")
WRAP_POLICIES = ("auto", "size", "root")


class Schema:
    __pydantic_config__ = ConfigDict(extra="forbid", coerce_numbers_to_str=True, allow_inf_nan=False)


@dataclass(frozen=True)
class ModelConfig(Schema):
    name: str
    architecture: str | None = None  # a class of transformers
    hub: str | None = None
    pretrained: bool = False
    trust_remote_code: bool = False
    build: str | None = None
    batch: str | None = None
    kind: Kind | None = None
    wrap: str | list[str] = "auto"
    wrap_min_parameters: Count = 100_000
    torchbench: str | None = None  # the same architecture's name there
    eager_methods: list[str] = field(default_factory=list)  # Class.method names that dynamo must not trace
    eager_random: bool = False  # compiled code must draw the same random numbers as eager code
    min_seq_len: Count = 1
    fixed_length: bool = False  # the architecture takes no other seq_len than its own
    config: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class ParallelConfig(Schema):
    name: Literal["fsdp", "hsdp", "fsdp1", "ddp", "none"]
    reshard_after_forward: bool = True
    replicate: Count | None = None
    cpu_offload: bool = False
    sync_micro_steps: bool = True
    find_unused_parameters: bool = False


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
    precision: Literal["auto", "fp32", "bf16", "fp16", "amp"]
    recipe: Literal["stock", "tuned"]
    batch_size: Count
    seq_len: Count
    grad_accum: Count
    checkpointing: Literal["none", "full", "selective"]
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


@cache
def _adapter() -> TypeAdapter[Config]:
    return TypeAdapter(Config)


def parse_config(values: dict[str, Any]) -> Config:
    """Turns plain values into a Config, or raises BadInput."""
    try:
        config = _adapter().validate_python(values)
    except ValidationError as error:
        raise explain(error) from None
    rules = (_model_rules, _export_rules, _parallel_rules, _step_rules, _generate_rules)
    for refused, reason in (rule for listed in rules for rule in listed(config)):
        if refused:
            raise BadInput(reason)
    if config.reference_memory is not None:
        parse_size(config.reference_memory)
    return config


def explain(error: ValidationError, prefix: str = "") -> BadInput:
    problem = error.errors()[0]
    key = prefix + ".".join(str(part) for part in problem["loc"][:2])
    if problem["type"] == "unexpected_keyword_argument":
        return unknown_key(key)
    if problem["type"] == "missing":
        return BadInput(f"{key} is not set")
    return BadInput(f"{key}={problem['input']!r:.80}: {problem['msg'].replace('Input should', 'it must')}")


def _model_rules(config: Config) -> list[tuple[object, str]]:
    model = config.model
    sources = [key for key in ("architecture", "hub", "build") if getattr(model, key)]
    return [
        (not sources and model.name == "hf", "model=hf needs model.hub=ID_OR_FOLDER"),
        (not sources, f"model={model.name} needs model.build and model.batch, as dotted paths to functions"),
        (
            len(sources) > 1,
            f"model={model.name} has both model.{' and model.'.join(sources)}; "
            "use model=hf with model.hub, or model=custom with model.build",
        ),
        (model.build and not (model.batch or model.kind), "model.build needs model.batch, or model.kind"),
        (model.architecture and not (model.batch or model.kind), "model.architecture needs model.kind"),
        (model.pretrained and not model.hub, "model.pretrained=true needs model=hf and model.hub"),
        (model.trust_remote_code and not model.hub, "model.trust_remote_code needs model=hf and model.hub"),
        (
            0 < min(config.lengths) < model.min_seq_len,
            f"model={model.name} is another architecture below model.min_seq_len={model.min_seq_len}, "
            f"and this run would use a length of {min(config.lengths)}",
        ),
        (not model.wrap, "model.wrap is empty; use model.wrap=root for a single unit"),
        (
            model.wrap != "size" and model.wrap_min_parameters != ModelConfig.wrap_min_parameters,
            "model.wrap_min_parameters needs model.wrap=size",
        ),
        (
            config.data != "synthetic" and (model.batch or model.kind not in (None, *TEXT_KINDS)),
            f"model={model.name} does not read text, so data must be synthetic",
        ),
    ]


def _parallel_rules(config: Config) -> list[tuple[object, str]]:
    parallel = config.parallel
    unsharded = parallel.name not in SHARDED
    needs_shards = f"needs parallel=fsdp, hsdp or fsdp1, not {parallel.name}"
    return [
        (unsharded and not parallel.reshard_after_forward, f"parallel.reshard_after_forward {needs_shards}"),
        (unsharded and parallel.cpu_offload, f"parallel.cpu_offload {needs_shards}"),
        (unsharded and config.model.wrap == "size", f"model.wrap=size {needs_shards}"),
        (parallel.replicate and parallel.name != "hsdp", "parallel.replicate needs parallel=hsdp"),
        (
            not parallel.sync_micro_steps and (config.grad_accum == 1 or parallel.name == "none"),
            "parallel.sync_micro_steps=false needs grad_accum above 1 and a strategy that communicates",
        ),
        (
            parallel.find_unused_parameters
            and (config.task != "train" or parallel.name in ("fsdp1", "none")),
            "parallel.find_unused_parameters needs task=train, and parallel=fsdp, hsdp or ddp",
        ),
        (
            parallel.name == "fsdp1" and parallel.cpu_offload and config.grad_accum > 1,
            "parallel=fsdp1 cannot accumulate gradients with cpu_offload; use parallel=fsdp",
        ),
    ]


def _step_rules(config: Config) -> list[tuple[object, str]]:
    compile_ = config.compile
    changed = [f.name for f in fields(compile_)[1:] if getattr(compile_, f.name) != f.default]
    of_inductor = [
        key for key in changed if key in ("mode", "freezing", "cpp_wrapper", "decompose_mm", "cache")
    ]
    if compile_.name == "aoti":
        of_inductor = [key for key in of_inductor if key != "freezing"]
    training = config.task == "train"
    return [
        (compile_.name == "none" and changed, f"compile=none compiles nothing; drop {_keys(changed)}"),
        (compile_.name != "inductor" and of_inductor, f"{_keys(of_inductor)} needs compile=inductor"),
        (
            compile_.freezing and (training or config.parallel.name != "none"),
            "compile.freezing turns weights into constants, so it needs parallel=none and no training",
        ),
        (
            compile_.dynamic and config.model.fixed_length,
            f"compile.dynamic varies the length, and model={config.model.name} takes only one",
        ),
        (compile_.dynamic and config.seq_len < 8, "compile.dynamic needs seq_len of 8 or more to vary it"),
        (not training and config.grad_accum > 1, "grad_accum needs task=train"),
        (not training and config.checkpointing != "none", "checkpointing needs task=train"),
        (not training and config.optimizer != "adamw", "optimizer needs task=train"),
        (config.recipe == "stock" and config.tuned != TunedConfig(), "tuned.* needs recipe=tuned"),
        (config.profile and config.accuracy == "only", "accuracy=only times nothing, so it cannot profile"),
        (config.reference_memory and not config.accuracy, "reference_memory needs the accuracy check"),
    ]


def _export_rules(config: Config) -> list[tuple[object, str]]:
    if config.compile.name not in FOREIGN:
        return []
    asked = f"compile={config.compile.name}"
    return [
        (config.task == "train", f"{asked} has no backward pass here; use task=infer or task=generate"),
        (config.parallel.name != "none", f"{asked} runs one whole replica on each rank; use parallel=none"),
        (
            config.compile.name in EXPORTED and config.compile.scope != "model",
            f"{asked} exports the whole model; drop compile.scope",
        ),
    ]


def _generate_rules(config: Config) -> list[tuple[object, str]]:
    settings = config.generate
    most_returned = settings.num_beams if settings.num_beams > 1 or not settings.samples else None
    return [
        (config.task != "generate" and settings != GenerateConfig(), "generate.* needs task=generate"),
        (
            settings.do_sample is False and settings.shapes_sampling,
            "generate.temperature, top_k and top_p need sampling; drop generate.do_sample=false",
        ),
        (
            most_returned and settings.num_return_sequences > most_returned,
            f"generate.num_return_sequences={settings.num_return_sequences} needs as many beams, or sampling",
        ),
        (config.task == "generate" and config.model.batch, f"model={config.model.name} cannot generate"),
    ]


def _keys(names: list[str]) -> str:
    return ", ".join(f"compile.{name}" for name in names)
