"""Trainings by transformers' Trainer and by accelerate in one launch, each recorded into a folder."""

import json
import os
import sys
from pathlib import Path

import torch
import transformers
import yaml
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from own_jobs import batch_of, stock_model

import distbench

QUIET = "wandb.mode=disabled"
ROWS = [
    {key: value[row] for key, value in batch_of(step, step).items()} for step in range(40) for row in (0, 1)
]


class Failing(transformers.TrainerCallback):
    def on_log(self, args, state, control, **_):
        if state.global_step == 3:
            raise ZeroDivisionError("in a callback")


def train(name, model, *callbacks, **more):
    settings = (
        {"max_steps": 5, "logging_steps": 1, "report_to": "none", "save_strategy": "no"}
        | yaml.safe_load(Path(sys.argv[1]).read_text())
        | more
    )
    arguments = transformers.TrainingArguments(
        name, disable_tqdm=True, eval_strategy="steps", eval_steps=4, **settings
    )
    callbacks = [distbench.TrainerCallback(QUIET, output_dir=name), *callbacks]
    trainer = transformers.Trainer(
        model, arguments, train_dataset=ROWS, eval_dataset=ROWS[:4], callbacks=callbacks
    )
    trainer.train()
    history = trainer.state.log_history
    return [entry[key] for entry in history for key in ("loss", "grad_norm", "eval_loss") if key in entry]


found = {"stock": train("stock", stock_model())}
model = distbench.parallelize(
    stock_model(), "device=cpu", "compile=none", "recipe=tuned", "checkpointing=full"
)
saving = {"save_strategy": "steps", "save_steps": 5, "save_only_model": True}
found["tuned"] = train("tuned", model, fsdp=None, fsdp_config=None, **saving)
try:
    train("failing", stock_model(), Failing())
except ZeroDivisionError as error:
    found["raised"] = str(error)

AcceleratorState._reset_state()
accelerator = Accelerator(cpu=True, mixed_precision="bf16", dynamo_backend="eager")
model = stock_model()
model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
with distbench.record(model, QUIET, output_dir="accelerate") as recorder:
    for step in range(4):
        with recorder.step(batch := batch_of(step, accelerator.process_index)):
            accelerator.backward(model(**batch).loss)
            optimizer.step()
            optimizer.zero_grad()
if os.environ["RANK"] == "0":
    Path("found.json").write_text(json.dumps(found))
torch.distributed.destroy_process_group()
