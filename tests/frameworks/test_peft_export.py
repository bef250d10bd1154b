"""`export --adapter` writes all of a PEFT adapter, whichever of its parameters an optimizer trains."""

import copy

import torch
from torch import nn

from elastic_agent.checkpoint import catalog, frozen, shards
from elastic_agent.cli.commands.export import export
from elastic_agent.protocol.manifest import CheckpointId, Manifest
from elastic_agent.recovery.state import Tracked
from elastic_agent.storage import job_storage


def test_an_adapter_with_a_frozen_half_and_its_average_load_in_peft(tmp_path):
    import peft
    from safetensors.torch import load_file

    base = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 2))
    config = peft.LoraConfig(r=2, target_modules=["0"], modules_to_save=["1"], init_lora_weights=False)
    model = peft.get_peft_model(copy.deepcopy(base), config)
    model.base_model.model[0].lora_A.requires_grad_(False)
    objects = {"model": model, "ema": copy.deepcopy(model).requires_grad_(False)}
    objects["optimizer"] = torch.optim.SGD(model.parameters(), 0.1)
    snapshot = shards.take_snapshot(Tracked(objects, None, torch.device("cpu")).capture(), 0, 1)
    storage, checkpoint = job_storage(str(tmp_path), "job"), CheckpointId(run=1, generation=1, step=1)
    shard = frozen.FrozenStore(storage).write(checkpoint, snapshot)
    catalog.commit(storage, Manifest(checkpoint=checkpoint, layout=snapshot.layout, shards=(shard,)))

    for name in "model", "ema":
        export("job", str(tmp_path), folder := tmp_path / name, None, [name], False, adapter=True)
        assert load_file(folder / "adapter_model.safetensors").keys() == peft.get_peft_model_state_dict(model).keys()
        loaded = peft.PeftModel.from_pretrained(copy.deepcopy(base), folder)
        torch.testing.assert_close(loaded(x := torch.randn(4, 8)), model(x))
