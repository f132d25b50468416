"""Makes a plain model take the examples of a batch one by one, as if there were no padding and no packing.

It reads only which example each token belongs to. The run's positions, boundaries and masks play no part.
"""

from functools import wraps
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from distbench.compile.router_logits import collects_router_logits
from distbench.data.batches import IGNORED_LABEL
from distbench.data.examples import EXAMPLE_IDS
from distbench.models.blueprint import loss_of


def take_whole_rows(module: nn.Module) -> None:
    """Each row is one sequence instead. That is another loss, whose sums are as long as the run's."""
    whole_forward = module.forward

    @wraps(whole_forward)
    def forward(*, input_ids: Tensor, labels: Tensor, **_: Any) -> Any:
        return whole_forward(input_ids=input_ids, labels=labels)

    module.forward = forward


def take_one_by_one(module: nn.Module, multiple: int = 1) -> None:
    """Each example is filled up on its right to a `multiple` of tokens, for kernels that take no other."""
    whole_forward, balances = module.forward, collects_router_logits(module)

    @wraps(whole_forward)
    def forward(*args: Any, **batch: Any) -> Any:
        if EXAMPLE_IDS not in batch:  # as in generation
            return whole_forward(*args, **batch)
        ids, tokens, labels = batch[EXAMPLE_IDS], batch["input_ids"], batch.get("labels")
        places = [(row, own == n) for row, own in enumerate(ids) for n in own.unique().tolist() if n]

        def rows_of(values: Tensor, some: list[tuple[int, Tensor]], filler: int) -> Tensor:
            rows = pad_sequence([values[place] for place in some], batch_first=True, padding_value=filler)
            missing = min(-rows.shape[1] % multiple, ids.shape[1] - rows.shape[1])
            return F.pad(rows, (0, missing), value=filler)

        def run(some: list[tuple[int, Tensor]], **more: Tensor) -> Any:
            if labels is not None:
                more["labels"] = rows_of(labels, some, IGNORED_LABEL)
            return whole_forward(input_ids=rows_of(tokens, some, 0), **more)

        if labels is None:
            logits = None
            for place in places:
                own = run([place])["logits"][0, : int(place[1].sum())]
                logits = own.new_zeros(*ids.shape, own.shape[-1]) if logits is None else logits
                logits[place] = own
            return {"logits": logits}
        if balances:  # the auxiliary loss is one of all the tokens together, so each example gets a row
            return {"loss": loss_of(run(places, attention_mask=rows_of(torch.ones_like(ids), places, 0)))}
        counts = [int((labels[place][1:] != IGNORED_LABEL).sum()) for place in places]
        losses = [loss_of(run([place])) * count for place, count in zip(places, counts, strict=True)]
        return {"loss": torch.stack(losses).sum() / sum(counts)}

    module.forward = forward
