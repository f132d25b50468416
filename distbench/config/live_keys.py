"""Which keys `parallelize` applies to a user's model, and why it refuses the others."""

from distbench.config.keys import is_among

_OF_THE_MODEL = (
    *("parallel", "compile", "recipe", "tuned", "precision", "device", "checkpointing", "checkpoint_share"),
    *("attention", "lora", "model.wrap", "model.wrap_min_parameters", "model.freeze", "model.tensor_plan"),
    *("model.eager_methods", "model.eager_random"),
)
LOSS_LEVERS = ("chunked_loss", "compiled_loss", "labelled_only", "padded_head")
# The levers that act in the training loop, and what a user's loop does for each.
LOOP_LEVERS = {
    "fused_optimizer": "give your optimizer fused=True",
    "optimizer_in_backward": "step inside `with distbench.optimizer_in_backward(model, optimizer)`",
    "keep_gathered": "call model.set_reshard_after_backward(is_last) before each micro-step",
}
_OF_THE_LOOP = {
    **{f"tuned.{lever}": advice for lever, advice in LOOP_LEVERS.items()},
    "parallel.sync_micro_steps": "call model.set_requires_gradient_sync(is_last), or use model.no_sync()",
    "max_grad_norm": "call distbench.clip_grad_norm(model, MOST)",
    **dict.fromkeys(("optimizer", "learning_rate"), "make your optimizer after this call"),
    **dict.fromkeys(("batch_size", "seq_len", "grad_accum", "data", "packing"), "your batches decide it"),
}
_OF_A_BENCHMARK = ("compile.cache", "compile.freezing", "compile.decompose_mm")


def is_of_the_model(key: str) -> bool:
    return is_among(key, _OF_THE_MODEL) and key not in (*_OF_THE_LOOP, *_OF_A_BENCHMARK)


def why_refused(key: str) -> str:
    if key in _OF_THE_LOOP:
        return f"{key} belongs to the training loop, and not to the model; {_OF_THE_LOOP[key]}"
    if is_among(key, ("model", "size")):
        return f"{key} says which model to build, and parallelize takes yours as it is; drop it"
    return f"{key} belongs to a benchmark's loop, and not to the model; drop it"
