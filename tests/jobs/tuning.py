"""A program that submits a function, then tunes another. Its arguments are JSON: options, and a Recipe's fields."""

import itertools
import json
import os
import runpy
import sys
import time

import torch
from ray import tune

import elastic_agent
from elastic_agent.integrations.tune import trainable


def scale(model, by):
    elastic_agent.log(1, rank=int(os.environ["RANK"]) * 0.0)
    return model.weight.detach() * by


def train(config, recipe):
    if config["hopeless"]:
        for step in itertools.count(1):
            elastic_agent.log(step, loss=1e9)
            time.sleep(0.1)
    sys.argv = ["train.py", recipe]
    runpy.run_path("train.py")


class Record(tune.Callback):
    def on_trial_result(self, iteration, trials, trial, result, **info):
        print("result", json.dumps([trial.config["hopeless"], result["step"], result["loss"]]))


options = json.loads(sys.argv[1])
model = torch.nn.Linear(2500, 2500)  # More than one part.
job = elastic_agent.submit(scale, [model], {"by": 2}, storage=options["storage"], workers=1)
assert list(job.metrics()) == [{"step": 1, "rank": 0}]
assert torch.equal(job.result(), model.weight * 2)
assert job.status().state == "succeeded"

results = tune.Tuner(
    trainable(train, [sys.argv[2]], metric="loss", **options),
    param_space={"hopeless": tune.grid_search([False, True])},
    tune_config=tune.TuneConfig(
        metric="loss", mode="min", max_concurrent_trials=1, scheduler=tune.schedulers.ASHAScheduler(grace_period=3)
    ),
    run_config=tune.RunConfig(callbacks=[Record()], verbose=0),
).fit()
assert not results.errors
