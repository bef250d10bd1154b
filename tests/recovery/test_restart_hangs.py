"""Hangs in scripts that know nothing of this product."""

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from elastic_agent.control import hangs
from elastic_agent.recovery.watchdog import RestartWatchdog
from tests.recovery.test_unchanged import SCRIPT, assert_matches_plain_pytorch, resumed, script, stored
from tests.rig.story import answer


def named(stage):
    return [entry.text.partition("(")[2].partition(",")[0] for entry in stage.log("loss")]


def test_the_hung_rank_is_named_with_its_stack_and_all_go_on_from_the_last_save(stage):
    hang, hold = answer("hang", step=4, rank=1), answer("hold the GIL", step=7, rank=0)
    cues = stored(3), hang, stored(6), hold
    # The timeout must outlast a `stored` cue, which holds rank 0 until the files have settled and are uploaded.
    stage.run(SCRIPT, *cues, nodes="ab", min_workers=2, step_timeout=15, max_failures=0)
    assert_matches_plain_pytorch(stage)
    assert (named(stage), resumed(stage)) == (["rank 1", "rank 0"], [0, 3, 6])
    assert [entry.worker for entry in stage.log("output") if "in point\n" in entry.text] == [2, 1]


def test_a_rank_that_holds_the_gil_from_its_first_moments_is_named(stage, tmp_path):
    text = """
        import ctypes, os, time, torch

        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            if os.environ["RANK"] == "0":
                ctypes.PyDLL(None).sleep(600)
            torch.optim.SGD([torch.zeros(1, requires_grad=True)]).step()
            time.sleep(600)
    """
    result = stage.run(script(tmp_path, text), nodes="ab", min_workers=2, step_timeout=3, max_failures=0)
    assert (result.state, named(stage)) == ("succeeded", ["rank 0"])


def test_the_default_takes_only_a_rank_that_is_stuck_in_a_step(stage, tmp_path, monkeypatch):
    monkeypatch.setattr(hangs, "timeout", lambda state: 0.9)
    text = """
        import ctypes, multiprocessing, os, socket, threading, time, torch, torch.distributed as dist

        def download():
            near, far = socket.socketpair()
            threading.Timer(3, far.close).start()
            near.makefile("rb").read()

        def older_child():
            go.set()
            child.join()

        def write_slowly():
            go.wait()
            with open(os.devnull, "wb", 0) as file:
                for _ in range(30):
                    file.write(bytes(9999)), time.sleep(0.1)

        class Model(torch.nn.Linear):
            def forward(self, x, alone=None):
                if alone and dist.get_rank() == 0:
                    print("at", alone, flush=True)
                    eval(alone)
                return super().forward(x)

        go = multiprocessing.Event()
        (child := multiprocessing.Process(target=write_slowly, daemon=True)).start()
        time.sleep(1.2)  # A newer child would excuse everything.
        dist.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(Model(1, 1))
        optimizer = torch.optim.SGD(model.parameters())
        first = os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
        healthy = "download()", "older_child()", "os.system('sleep 3')", "ctypes.PyDLL(None).sleep(3)"
        for alone in (None, *healthy, "time.sleep(600)") if first else ():
            model(torch.ones(1), alone).backward()
            optimizer.step()
            if alone is None and dist.get_rank() == 0:
                while not os.path.exists(WARNED):
                    time.sleep(0.1)
        dist.barrier()
    """
    warned = tmp_path / "warned"

    def warn_once(turn, text, original=hangs.Context.warn_once):
        if "outside a training step" in text:
            warned.touch()
        original(turn, text)

    monkeypatch.setattr(hangs.Context, "warn_once", warn_once)
    path = script(tmp_path, text.replace("WARNED", repr(str(warned))))
    assert stage.run(path, nodes="ab", min_workers=2, max_failures=0).state == "succeeded"
    assert named(stage) == ["rank 0"]
    assert "at time.sleep(600)" in stage.said()


def test_watching_optimizer_steps_breaks_no_compiled_graph():
    class Sign(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            weight.sub_(weight.grad.sign())

    weight = torch.nn.Parameter(torch.ones(2))
    weight.grad = torch.ones(2)
    with register_optimizer_step_pre_hook(RestartWatchdog(print)._note_step):
        torch.compile(Sign([weight], {}).step, fullgraph=True, backend="eager")()
    assert weight.tolist() == [0, 0]
