"""Which of a script's plain variables steer its training."""

import textwrap

import pytest

from elastic_agent.training.guards.source import SourceCode

FUNCTIONS = """
def set_rate(optimizer, rate):
    for group in optimizer.param_groups:
        group["lr"] = rate
def rate_at(at):
    return 0.1 if at < 5 else 0.01
def blend(average, model, decay):
    for old, new in zip(average, model.parameters()):
        old.lerp_(new, 1 - decay)
def shadowed():
    n = 2
    return n
def report(step):
    print(step, n)
"""


def read(tmp_path, body, before=FUNCTIONS):
    path = tmp_path / f"job{len(list(tmp_path.iterdir()))}.py"
    path.write_text(f"for step in job.steps():\n{textwrap.indent(body, '    ')}\n{before}")
    return SourceCode([], [(str(path), 1)])


@pytest.mark.parametrize(
    ("body", "effect"),
    [
        ("optimizer.param_groups[0]['lr'] = 0.1 / n", "sets the learning rate at job0.py:2"),
        ("set_rate(optimizer, rate_at(n))", "sets the learning rate"),
        ("if n > 3:\n for g in optimizer.param_groups: g['lr'] *= 0.5", "sets the learning rate"),
        ("for g in optimizer.param_groups: g['weight_decay'] = decays[n]", "sets an option"),
        (
            "w = min(1, n / 9)\nfor x in step:\n loss = f(x)\n loss += w * g(x)\n step.backward(loss)",
            "goes into the loss",
        ),
        ("blend(average, model, decay=(1 + n) / (10 + n))", "changes weights"),
        ("for k, v in model.state_dict().items(): ema[k] = ema[k] + (v - ema[k]) / n", "changes weights"),
        ("clip_grad_norm_(model.parameters(), 1 + n)", "changes weights or gradients"),
        ("if n % 4 == 0: schedule.step()", "decides whether schedule.step() is called"),
        ("if n > 3: job.stop()", "decides whether job.stop() is called"),
        ("if step.loss < n:\n if job.rank == 0: torch.save(model, 'best.pt')", "decides which model is saved"),
        ("print(n)\njob.log(n=n)\nreport(step)", None),
        ("for x in step:\n loss = f(x) * shadowed()\n step.backward(loss)\nloss = total / n", None),
        ("n = 0\nfor x in step:\n n += 1\n step.backward(f(x) / n)", None),
        ("if n % 9 == 0: row['lr'] = optimizer.param_groups[0]['lr']", None),
        ("if n % 9 == 0:\n row = {'lr': optimizer.param_groups[0]['lr']}\n row['n'] = n", None),
        ("if n % 9 == 0: torch.save(model.state_dict(), 'last.pt')", None),
        ("if n % 9 == 0: norm = clip_grad_norm_(model.parameters(), 1e9)", None),
        ("running.add_(step.loss / n)", None),
        ("for k, p in model.named_parameters(): norms[k] = norms[k] + p.norm() / n", None),
        ("if time.time() - n > 60: torch.save({'loss': step.loss}, 'last.pt')", None),
    ],
)
def test_a_variable_is_followed_to_what_it_changes(tmp_path, body, effect):
    found = read(tmp_path, f"{body}\nn += 1").effect_of("n")
    assert found is None if effect is None else effect in found


def test_a_best_score_in_a_periodic_call_counts(tmp_path):
    call = "def check():\n global best\n if (score := f()) > best:\n  best = score\n  torch.save(model, 'best.pt')"
    source = read(tmp_path, "pass", call)
    assert "which model is saved" in source.effect_of_losing("best")


@pytest.mark.parametrize(
    ("body", "matters"),
    [
        ("if step.index == 5: n = 0.5\nstep.backward(n * loss)", True),
        ("if step.index % 5 == 0:\n n = rate_at(step.index)\n set_rate(optimizer, n)", False),
        ("if mode == 'ramp': n = step.index / 9\nstep.backward(n * loss)", False),
        ("if step.index > 5: n = 0.5\nstep.backward(n * loss)", False),
        ("if step.epoch != n:\n n = step.epoch\n set_rate(optimizer, rate_at(n))", False),
        ("if step.epoch != n:\n n = step.epoch\n schedule.step()", True),
        ("n += time.time() - began\nif n > 3600: job.stop()", False),
        ("n += step.loss\nif not math.isfinite(n): job.stop()", False),
        ("n += step.loss\nif step.index % 9 == 0:\n plateau.step(n)\n n = 0", True),
    ],
)
def test_only_a_variable_with_a_history_is_missed(tmp_path, body, matters):
    assert bool(read(tmp_path, body).effect_of_losing("n")) == matters


def test_only_the_code_of_a_step_is_in_the_checksum(tmp_path):
    first = read(tmp_path, "report(step)").checksum()
    assert read(tmp_path, "report( step )  # Why.", FUNCTIONS.replace("0.01", "0.02") + "save()").checksum() == first
    assert read(tmp_path, "report(step)", FUNCTIONS.replace("step, n", "step")).checksum() != first
