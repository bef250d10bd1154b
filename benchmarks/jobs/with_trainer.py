"""The workload as a Hugging Face Trainer script, written for torchrun. elastic-train runs it unchanged."""

import os
from pathlib import Path

import torch
import torch.distributed as dist
from transformers import Trainer, TrainerCallback, TrainingArguments

from benchmarks.jobs.workload import CHECKPOINT, Workload, note_ready, note_step


class Model(torch.nn.Module):
    def __init__(self, work: Workload, layers: torch.nn.Module) -> None:
        super().__init__()
        self.work, self.layers = work, layers

    def forward(self, rows: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"loss": self.work.loss(self.layers, rows)}


class NoteSteps(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        note_step(state.global_step - 1, dist.get_world_size(), Workload.of_this_node().global_batch)


def main() -> None:
    work, folder = Workload.of_this_node(), Path(os.environ[CHECKPOINT]).parent
    layers, optimizer, data = work.build()
    arguments = TrainingArguments(
        output_dir=str(folder),
        max_steps=10**7,
        per_device_train_batch_size=work.micro_batch,
        gradient_accumulation_steps=work.micro_batches // int(os.environ["WORLD_SIZE"]),
        lr_scheduler_type="constant",
        max_grad_norm=0,
        save_steps=work.steps_between_saves,
        save_total_limit=2,
        logging_strategy="no",
        report_to="none",
        disable_tqdm=True,
        use_cpu=True,
        ddp_backend="gloo",
        ddp_find_unused_parameters=False,
    )
    rows = [{"rows": row} for row in data]
    trainer = Trainer(Model(work, layers), arguments, train_dataset=rows, optimizers=(optimizer, None))
    trainer.add_callback(NoteSteps())
    note_ready(layers)
    # The state is written last, so a folder without it is one that a kill interrupted.
    whole = [state.parent for state in folder.glob("checkpoint-*/trainer_state.json")]
    newest = max(whole, key=lambda each: int(each.name.removeprefix("checkpoint-")), default=None)
    trainer.train(resume_from_checkpoint=newest and str(newest))


if __name__ == "__main__":
    main()
