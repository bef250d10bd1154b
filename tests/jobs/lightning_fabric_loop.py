"""A Fabric script for one device, which never calls launch()."""

import torch
from lightning_fabric import Fabric
from torch.utils.data import DataLoader

from tests.jobs import points
from tests.jobs.lightning_model import digest
from tests.jobs.lightning_recipe import dataset, network

fabric, net = Fabric(devices=1), network()
model, optimizer = fabric.setup(net, torch.optim.SGD(net.parameters(), lr=0.1))
for step, (ids, x, y) in enumerate(fabric.setup_dataloaders(DataLoader(dataset(24), batch_size=4))):
    optimizer.zero_grad()
    fabric.backward(torch.nn.functional.mse_loss(model(x), y))
    optimizer.step()
    points.trace(step=step, ids=ids.tolist(), weights=digest(net), lr=None, loss=None, world_size=fabric.world_size)
