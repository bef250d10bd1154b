"""The soak test's job as a Hugging Face Trainer script: `with_trainer.py FOLDER`.

It logs, evaluates and saves as usual, so that faults also hit those, and a callback's own collective.
"""

import time

import regression
import torch
import torch.distributed as dist
from orders import ordered_to, told_to_stop, trace
from regression import EVALUATED_EVERY, GLOBAL_BATCH, LOGGED_EVERY, MICRO_BATCH, SAMPLES, RunningTotals
from transformers import Trainer, TrainerCallback, TrainingArguments

import elastic_agent

MICRO_BATCH_SECONDS = 0.03

elastic_agent.exact(global_batch=GLOBAL_BATCH)
(linear, optimizer), data, totals, used = regression.build(), regression.data(SAMPLES), RunningTotals(), []
batches = list(torch.utils.data.DataLoader(data, GLOBAL_BATCH))


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = linear

    def forward(self, x, labels, ids):
        if self.training:
            time.sleep(3600 if ordered_to("hang") else MICRO_BATCH_SECONDS)
            used.extend(ids.tolist())
        return {"loss": regression.loss(self.linear(x), labels)}


class Record(TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        used.clear()
        # The Trainer's own loss is in float32, which is too coarse to show that this rank has the right weights.
        x, y, _ = batches[state.global_step % len(batches)]
        self.loss = regression.loss(linear(x), y).item()

    def on_step_end(self, args, state, control, **_):
        totals.add(linear)
        trace(step=state.global_step - 1, world_size=args.world_size, rank=args.process_index, loss=self.loss, ids=used)


class Stop(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        told = torch.tensor(int(told_to_stop()))
        if args.world_size > 1:
            dist.all_reduce(told)
        control.should_training_stop |= bool(told)


class Diverge(TrainerCallback):
    """The replicas are compared before an evaluation, so a minority that diverges just then gives no wrong gradient."""

    def on_step_end(self, args, state, control, **_):
        if control.should_evaluate and args.world_size >= 3 and ordered_to("diverge"):
            linear.weight.data.add_(1e-3)


arguments = TrainingArguments(
    "/dev/shm/out",  # The soak fills the disk of the working folder, and a Trainer cannot survive a failed save.
    max_steps=10**7,
    per_device_train_batch_size=MICRO_BATCH,
    per_device_eval_batch_size=1,
    train_sampling_strategy="sequential",
    lr_scheduler_type="constant",
    max_grad_norm=0,
    logging_steps=LOGGED_EVERY,
    eval_strategy="steps",
    eval_steps=EVALUATED_EVERY,
    save_steps=2 * EVALUATED_EVERY,
    save_total_limit=2,
    report_to="none",
    disable_tqdm=True,
    use_cpu=True,
)
rows = [{"x": x, "labels": y, "ids": ids} for x, y, ids in data]
trainer = Trainer(
    Model(),
    arguments,
    train_dataset=rows,
    eval_dataset=rows[:GLOBAL_BATCH],
    optimizers=(optimizer, None),
    callbacks=[Record(), Stop(), Diverge()],
)
trainer.train()
if trainer.is_world_process_zero():
    result = {"model": linear.state_dict(), "totals": totals.state_dict(), "history": trainer.state.log_history}
    torch.save(result, "result.pt")
