"""A Trainer job that distbench records. docs/guides/own-trainer.md runs it.

torchrun --nproc-per-node 2 examples/train.py MODEL TRAINER_YAML OUTPUT_DIR [KEY=VALUE ...]

With keys, distbench.parallelize shards the model in place of the Trainer.
"""

import sys
from pathlib import Path

import torch
import yaml
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

import distbench

STEPS, LENGTH = 8, 64
name, settings_file, output_dir, *keys = sys.argv[1:]
settings = yaml.safe_load(Path(settings_file).read_text(encoding="utf-8"))
if keys:  # `fsdp: true` stays, so that the Trainer saves shards as shards
    settings = {
        key: value for key, value in settings.items() if not key.startswith(("fsdp_config", "torch_compile"))
    }
arguments = TrainingArguments(output_dir, max_steps=STEPS, save_strategy="no", report_to="none", **settings)

model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
if keys:
    model = distbench.parallelize(model, *keys)
rows = torch.randint(model.config.vocab_size, (256, LENGTH), generator=torch.Generator().manual_seed(0))
data = [{"input_ids": row, "labels": row} for row in rows]

callback = distbench.TrainerCallback(output_dir=output_dir)
Trainer(model, arguments, train_dataset=data, callbacks=[callback]).train()
torch.distributed.destroy_process_group()
