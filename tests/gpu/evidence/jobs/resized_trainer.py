"""The benchmarks' workload as an unchanged Trainer script, until the test says "stop". It takes a width."""

import sys

from transformers import Trainer, TrainerCallback, TrainingArguments

from benchmarks.jobs.with_trainer import Model
from benchmarks.jobs.workload import Workload
from tests.gpu.evidence.jobs.finished_steps import report_in_framework
from tests.gpu.evidence.part import REHEARSAL


class Report(TrainerCallback):
    def on_step_end(self, args, state, control, model, **_):
        control.should_training_stop = report_in_framework(model, state.global_step - 1)


work = Workload(width=int(sys.argv[1]), sleep=0.01)
layers, optimizer, data = work.build()
arguments = TrainingArguments(
    "out",
    max_steps=10**7,
    per_device_train_batch_size=work.micro_batch,
    gradient_accumulation_steps=work.micro_batches // 2,  # The job begins with two workers.
    save_strategy="no",
    report_to="none",
    disable_tqdm=True,
    use_cpu=REHEARSAL,
)
rows = [{"rows": row} for row in data]
Trainer(Model(work, layers), arguments, train_dataset=rows, optimizers=(optimizer, None), callbacks=[Report()]).train()
