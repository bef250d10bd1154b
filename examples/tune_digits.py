"""Searches for a learning rate with Ray Tune. Each trial is an elastic job.

python examples/tune_digits.py
"""

import torch
from ray import tune
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset

import elastic_agent
from elastic_agent.integrations.tune import trainable


def train(config: dict[str, float], images: torch.Tensor, labels: torch.Tensor) -> None:
    job = elastic_agent.init()
    model = job.replicate(nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10)).to(job.device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=config["lr"])
    job.track(model=model, optimizer=optimizer)
    job.every(
        50, lambda: job.log(accuracy=(model(images[:360].to(job.device)).argmax(1).cpu() == labels[:360]).sum() / 360)
    )
    for step in job.steps(TensorDataset(images[360:], labels[360:]), global_batch=64, micro_batch=32, total=800):
        for x, y in step:
            step.backward(nn.functional.cross_entropy(model(x), y))
        optimizer.step()


if __name__ == "__main__":
    digits = load_digits()
    data = torch.tensor(digits.data, dtype=torch.float32) / 16, torch.tensor(digits.target)
    search = tune.TuneConfig(
        metric="accuracy", mode="max", scheduler=tune.schedulers.ASHAScheduler(), max_concurrent_trials=1
    )
    rates = {"lr": tune.grid_search([3e-3, 1e-5, 3e-2])}
    best = (
        tune.Tuner(trainable(train, data, workers="1:2"), param_space=rates, tune_config=search).fit().get_best_result()
    )
    print(f"Best learning rate: {best.config['lr']}, with {best.metrics['accuracy']:.1%} on held-out digits")
