import sys
from types import ModuleType

import pytest

from elastic_agent.integrations.patching import Framework
from elastic_agent.protocol.errors import UsageError


@pytest.fixture
def toy(monkeypatch):
    class Base:
        def step(self, by):
            return by

    class Trainer(Base):
        size = property(lambda self: 3)
        half = staticmethod(lambda of: of // 2)

    module = ModuleType("toy")
    module.Trainer, module.__version__ = Trainer, "9.1"
    monkeypatch.setitem(sys.modules, "toy", module)
    return module


def doubled(original, *args):
    return 2 * original(*args)


def test_patches_hold_only_inside_the_block(toy):
    one, other, before = toy.Trainer(), toy.Trainer(), dict(vars(toy.Trainer))
    patches = dict.fromkeys([":Trainer.step", "toy:Trainer.size", ":Trainer.half", "one:step"], doubled)
    with Framework("toy", "toy<9").patched(patches, one=one):
        assert (one.step(1), other.step(1), other.size, other.half(8)) == (4, 2, 6, 8)
    assert dict(vars(toy.Trainer)) == before and not vars(one)


def test_a_missing_hook_fails_no_import_and_is_refused_by_name_when_training_begins(toy):
    framework = Framework("toy", "toy<9")
    framework.install({":Trainer.gone": doubled, ":Trainer.step": doubled})
    assert toy.Trainer().step(1) == 2
    refusal = r"toy 9.1 has no Trainer.gone, Loop.run, which elastic-train needs. Install 'toy<9'"
    with pytest.raises(UsageError, match=refusal), framework.patched({":Trainer.size": doubled, "lost:Loop.run": None}):
        pass
    assert toy.Trainer().size == 3
