"""precision=fp8: torchao's float8 products in the linear layers of the blocks, scaled by whole tensors."""

from torch import nn

from distbench.config.schema import Config
from distbench.errors import BadInput, missing_extra
from distbench.models.linears import layers_of_blocks, stacked_experts
from distbench.models.names import short_names
from distbench.transforms.transform import Site, Transform

_MULTIPLE = 16  # of both widths, for a GPU's kernels. A CPU would take any, and then check another model


def choose(config: Config, draft: Site) -> Transform | None:
    if config.precision != "fp8":
        return None
    try:
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training
    except ModuleNotFoundError as error:
        raise missing_extra("precision=fp8", "torchao", "fp8") from error
    layers = _layers(draft)
    chosen = {path for path, layer in layers.items() if _suits(layer)}
    if not chosen:
        raise BadInput(
            f"precision=fp8 needs an nn.Linear in the blocks whose widths are multiples of {_MULTIPLE}, and "
            f"model={config.model.name} has none; use precision=bf16"
        )
    on_cpu = config.device == "cpu"
    # A weight's gradient sums over the tokens, so they are padded to a multiple where they are none.
    settings = Float8LinearConfig(emulate=on_cpu, pad_inner_dim=True)

    def apply(site: Site) -> None:
        paths = {path for path, layer in _layers(site).items() if _suits(layer)}
        convert_to_float8_training(site.module, module_filter_fn=lambda _, p: p in paths, config=settings)

    def size(paths: set[str]) -> int:
        return sum(layers[path].weight.numel() for path in paths)

    share = size(chosen) / sum(parameter.numel() for parameter in draft.module.parameters())
    changes = [
        f"float8 products in {len(chosen):,} linear layer(s), which hold {share:.0%} of the parameters: "
        f"{', '.join(short_names(sorted(chosen)))}; all else is bf16"
    ]
    odd, experts = sorted(layers.keys() - chosen), stacked_experts(draft.module)
    notes = {
        "float8 is emulated on a CPU, so the speed of this run means nothing": on_cpu,
        f"{', '.join(short_names(odd))} stay in bf16, since a width is no multiple of {_MULTIPLE}": odd,
        "the stacked experts stay in bf16, since they are no linear layers": experts,
        "the bf16 weights are cast in each pass, as in training; a server would store them in float8": (
            not config.trains
        ),
    }
    return Transform(apply, ("arms", "baseline"), changes=changes, notes=[n for n, on in notes.items() if on])


def _layers(site: Site) -> dict[str, nn.Linear]:
    """Not a subclass, whose forward torchao would drop, nor a router or an adapter, which need precision."""
    parts = {path: site.module.get_submodule(path) for path in layers_of_blocks(site.module, site.blocks)}
    return {path: part for path, part in parts.items() if type(part) is nn.Linear and ".lora_" not in path}


def _suits(layer: nn.Linear) -> bool:
    return layer.in_features % _MULTIPLE == layer.out_features % _MULTIPLE == 0
