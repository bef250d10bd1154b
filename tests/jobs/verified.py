"""One small script for each framework. With the argument `forgetful`, the Trainers' keep state that nothing saves."""

import sys

import torch
from torch.utils.data import DataLoader, StackDataset

torch.manual_seed(0)
data, FORGETFUL = StackDataset(x=torch.randn(4000, 4), labels=torch.randn(4000)), "forgetful" in sys.argv
held_out = StackDataset(x=torch.randn(8, 4), labels=torch.randn(8))


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(4, 1)

    def forward(self, x, labels):
        return {"loss": (self.net(x).squeeze(1) - labels).square().mean()}


def lightning():
    import lightning as L
    from torchmetrics import MinMetric

    scale = 1.0

    class Module(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.model, self.best = Model(), MinMetric()

        def training_step(self, batch):
            return self.model(**batch)["loss"] * scale

        def validation_step(self, batch):
            self.log("error", error := self.model(**batch)["loss"])
            self.best(error)

        def on_train_epoch_end(self):
            nonlocal scale
            scale /= 1 + FORGETFUL

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]

    best = L.pytorch.callbacks.ModelCheckpoint(monitor="error")
    trainer = L.Trainer(max_epochs=30, callbacks=[best], logger=L.pytorch.loggers.CSVLogger("logs"))
    trainer.fit(Module(), DataLoader(data, 4, shuffle=True), DataLoader(held_out, 4))
    trainer.save_checkpoint("final.ckpt")


def trainer():
    from transformers import Trainer, TrainerCallback, TrainingArguments

    best = 1e9

    class Best(TrainerCallback):
        def on_evaluate(self, args, state, control, metrics, **_):
            nonlocal best
            best = min(best, metrics["eval_loss"])

    settings = TrainingArguments("out", num_train_epochs=30, eval_strategy="epoch", save_steps=500, use_cpu=True)
    trainer = Trainer(Model(), settings, train_dataset=data, eval_dataset=held_out, callbacks=[Best()] * FORGETFUL)
    trainer.save_metrics("train", trainer.train().metrics)
    trainer.save_model("final")


def accelerate():
    from accelerate import Accelerator

    accelerator, model = Accelerator(cpu=True), Model()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(data, 4, shuffle=True))
    rate = 0.1
    for epoch in range(30):
        for batch in loader:
            optimizer.param_groups[0]["lr"] = rate
            accelerator.backward(model(**batch)["loss"])
            optimizer.step()
            optimizer.zero_grad()
        rate /= 2
        accelerator.save(accelerator.unwrap_model(model).state_dict(), f"epoch-{epoch}.pt")


globals()[sys.argv[1]]()
