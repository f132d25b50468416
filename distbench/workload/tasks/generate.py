"""One generation step: a whole call of `generate`, from the prompt to the last token."""

import copy
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import wraps
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from distbench.compile.compiler import uses_cuda_graphs
from distbench.config.schema import Config
from distbench.data.batches import Batch
from distbench.errors import BadInput
from distbench.models.hub import load_tokenizer
from distbench.models.layout import encoder_paths, is_encoder_decoder
from distbench.models.weights import mix_seed
from distbench.workload import decoding
from distbench.workload.kept_cache import kept_cache
from distbench.workload.tasks.infer import Inference
from distbench.workload.tasks.task import Mark, Observer, Work, unmarked
from distbench.workload.workload import Workload

_PROMPT_TOKENS_SHOWN = 16


class Clock(transformers.StoppingCriteria):
    """Stops nothing. `generate` consults it once for each token, just after choosing it."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.start = time.perf_counter()
        self.token_ms: list[float] = []

    def __call__(self, input_ids: Tensor, scores: Any, **kwargs: Any) -> Tensor:
        if self.device.type != "cpu":
            torch.accelerator.synchronize()
        self.token_ms.append(1000 * (time.perf_counter() - self.start))
        return torch.zeros(len(input_ids), dtype=torch.bool, device=input_ids.device)


def real_lengths(tokens: Tensor, ends: list[int]) -> Tensor:
    """For each row, the tokens up to and including its first end token. Padding follows that."""
    ended = torch.isin(tokens, torch.tensor(ends, dtype=tokens.dtype, device=tokens.device))
    return ((ended.cumsum(1) - ended.long()) == 0).sum(1)


@dataclass(frozen=True)
class Generated:
    prompts: Batch
    tokens: Tensor  # the new ones, a row for each returned sequence
    token_ms: list[float]


class Generation(Inference):
    watched_passes = 2  # on hundreds of ranks, the comparisons of every token would take minutes
    _generator: Any = None
    _last: Generated

    @classmethod
    def prepare(cls, workload: Workload, module: nn.Module) -> Workload:
        kind, notes = workload.blueprint.kind, list(workload.notes)
        decoding.check_can_generate(module, kind, workload.facts.name)
        if kind == "speech_seq2seq":
            notes.append("the prompt is the audio alone, so seq_len bears only on the reported loss")
        facts = replace(workload.facts, token_unit="generated token, up to the end token")
        settings = decoding.make_generation_config(workload.config, module)
        return replace(workload, facts=facts, notes=notes, generation_config=settings)

    @classmethod
    def rounds(cls, config: Config) -> int:
        return config.generate.max_new_tokens

    @classmethod
    def planned_tokens(cls, workload: Workload) -> int:
        config = workload.config
        return config.rows * config.generate.num_return_sequences * cls.rounds(config)

    @classmethod
    def sample(cls, model: nn.Module, workload: Workload, arm: AbstractContextManager[None]) -> Any:
        if not workload.config.model.pretrained:
            return None
        with arm:
            generated = cls(model, workload).generate(workload.step_batches(0)[0])
        try:
            tokenizer = load_tokenizer(workload.config.model)
        except BadInput:  # weights without a tokenizer are no reason to fail
            return None
        prompt = generated.prompts.get("input_ids")
        return {
            "prompt": "(audio)" if prompt is None else tokenizer.decode(prompt[0, -_PROMPT_TOKENS_SHOWN:]),
            "text": tokenizer.decode(generated.tokens[0], skip_special_tokens=True),
        }

    def step(self, batches: list[Batch], mark: Mark = unmarked) -> None:
        with mark("forward"):
            self._last = self.generate(batches[0])

    def work(self, batches: list[Batch], length: int) -> Work:
        tokens, token_ms = self._last.tokens, self._last.token_ms
        complete = len(token_ms) == self.rounds(self.workload.config)
        return Work(int(self._lengths(tokens).sum()), len(tokens), complete, token_ms)

    def checked_outputs(self, batches: list[Batch], observer: Observer) -> dict[str, Any]:
        """Keeps the logits of each pass.

        The search is handed the leader's logits in place of the model's own. It then makes the leader's
        every choice, be it greedy, sampled or among beams, so all models are compared on the same prefixes.
        """
        leader, leads = observer.leader, not observer.leader
        found = leader if leads else {}

        def follow(logits: Tensor) -> Tensor:
            name = f"logits of token {len(found) + 1}"
            if not leads and name not in leader:  # this rank has ended, and only keeps others company
                return logits
            found[name] = logits.to("cpu", copy=True)  # those of all tokens may not fit on the device
            return leader[name].to(logits.device, torch.float32, copy=True)

        if observer.around:  # the model alone: the search must draw and round as it does for the arms
            for part in map(self.model.get_submodule, ["", *encoder_paths(self.model)]):
                part.forward = _unless_generating(part.forward, observer.around)
        self.generate(batches[0], follow, observer.plain)
        return {key: kept for name, each in found.items() for key, kept in observer.keep(each, name).items()}

    def free_run(self, batch: Batch, plain: bool) -> list[list[int]]:
        tokens = self.generate(batch, plain=plain).tokens
        return [row[:length] for row, length in zip(tokens.tolist(), self._lengths(tokens), strict=True)]

    def generate(
        self, batch: Batch, on_logits: Callable[[Tensor], Tensor] | None = None, plain: bool = False
    ) -> Generated:
        """Generates once. With `plain`, it does so as the library does by default, on this rank alone.

        `on_logits` sees the last logits of each pass, and returns those that the search gets.
        """
        settings = self.workload.generation_config
        if plain:
            settings = copy.deepcopy(settings)
            settings.cache_implementation = None
        device = next(value.device for value in batch.values())
        # The same for every call, so that both arms sample alike.
        torch.manual_seed(mix_seed(self.workload.config.seed, self.workload.dp_rank))
        clock = Clock(device)
        prompts: Batch = {}
        keeps_cache = uses_cuda_graphs(self.workload.config.compile, device) and not plain

        def intercept(module: nn.Module, _inputs: Any, output: Any) -> None:
            if keeps_cache:
                kept_cache(module).take(output)
            if on_logits:
                output["logits"] = on_logits(output["logits"][:, -1])[:, None]

        def run(module: nn.Module) -> dict[str, Tensor]:
            if self._generator is None:
                self._generator = decoding.generator_of(module)
            if (examples := self.workload.batches.examples) and self.workload.batches.ragged:
                prompts.update(
                    decoding.example_prompts(batch, examples.form != "text", settings.pad_token_id)
                )
            else:
                prompts.update(
                    decoding.make_prompts(batch, is_encoder_decoder(module), settings.pad_token_id)
                )
            own, options = kept_cache(module).lend(prompts, settings) if keeps_cache else (settings, {})
            options |= {
                "stopping_criteria": transformers.StoppingCriteriaList([clock]),
                # A rank whose sequences have ended must go on gathering parameters for the others.
                "synced_gpus": self.workload.strategy.shards and not plain,
            }
            with module.register_forward_hook(intercept):
                return {"tokens": decoding.generate(self._generator, prompts, own, **options)}

        with torch.no_grad(), self.workload.precision.autocast(device):
            tokens = self.model(run=run)["tokens"]
        return Generated(prompts, tokens, clock.token_ms)

    def _lengths(self, tokens: Tensor) -> Tensor:
        return real_lengths(tokens, decoding.end_tokens(self.workload.generation_config.eos_token_id))


def _unless_generating(forward: Callable[..., Any], context: Callable[[], Any]) -> Callable[..., Any]:
    @wraps(forward)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        with nullcontext() if "run" in kwargs else context():
            return forward(*args, **kwargs)

    return wrapped
