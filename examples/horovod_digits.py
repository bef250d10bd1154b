"""An elastic Horovod script on scikit-learn's handwritten digits.

elastic-train submit examples/horovod_digits.py --chaos 20s -- --pause 0.1
torchrun --standalone --nproc-per-node 2 examples/horovod_digits.py
python examples/horovod_digits.py
"""

import argparse
import os
import time

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import elastic_agent
import elastic_agent.horovod as hvd  # In place of: import horovod.torch as hvd

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=20)
parser.add_argument("--batch-size", type=int, default=32, help="for each worker")
parser.add_argument("--lr", type=float, default=0.05, help="for one worker")
parser.add_argument("--pause", type=float, default=0, help="seconds added to each step, to leave time for faults")
args = parser.parse_args()

hvd.init()
device = torch.device("cpu")
if torch.cuda.is_available():
    device = torch.device("cuda", hvd.local_rank())
    torch.cuda.set_device(device)

digits = load_digits()
images, labels = torch.tensor(digits.data, dtype=torch.float32) / 16, torch.tensor(digits.target)
held_out = torch.arange(len(images)) % 5 == 0
train_set = TensorDataset(images[~held_out], labels[~held_out])
test_images, test_labels = images[held_out].to(device), labels[held_out].to(device)
sampler = hvd.elastic.ElasticSampler(train_set)
loader = DataLoader(train_set, args.batch_size, sampler=sampler)

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10)).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=args.lr * hvd.size(), momentum=0.9)
optimizer = hvd.DistributedOptimizer(optimizer, named_parameters=model.named_parameters())


def scale_learning_rate() -> None:
    for group in optimizer.param_groups:
        group["lr"] = args.lr * hvd.size()


@torch.no_grad()
def accuracy() -> float:
    """Each worker scores its part of the held-out digits."""
    mine = slice(hvd.rank(), None, hvd.size())
    correct = (model(test_images[mine]).argmax(1) == test_labels[mine]).sum()
    return hvd.allreduce(correct, op=hvd.Sum).item() / len(test_labels)


@hvd.elastic.run
def train(state: hvd.elastic.TorchState) -> None:
    while state.epoch < args.epochs:
        sampler.set_epoch(state.epoch)
        for number, (x, y) in enumerate(loader):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x.to(device)), y.to(device)).backward()
            optimizer.step()
            sampler.record_batch(number, args.batch_size)
            state.step += 1
            state.commit()
            time.sleep(args.pause)
        elastic_agent.log(state.step, accuracy=accuracy())  # Optional: shown with the job's progress.
        state.epoch += 1


state = hvd.elastic.TorchState(model, optimizer, sampler=sampler, epoch=0, step=0)
state.register_reset_callbacks([scale_learning_rate])
train(state)

final_accuracy = accuracy()
if hvd.rank() == 0:
    os.makedirs("outputs", exist_ok=True)
    torch.save(model.state_dict(), "outputs/digits.pt")
    print(f"Accuracy on {len(test_labels)} held-out digits: {final_accuracy:.1%}")
