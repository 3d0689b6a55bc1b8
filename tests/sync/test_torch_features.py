"""Torch's optimizers, schedulers, loss scaling, `nn.utils` and compiler: each is right, or refused by name."""

import inspect

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.optim import lr_scheduler, swa_utils
from torch.utils.checkpoint import checkpoint

import hvdrl
from tests.support.models import (
    assert_matches_one_process,
    assert_same_everywhere,
    mlp,
    of_rank,
    samples,
    warns_on_main,
    weight,
)

pytestmark = pytest.mark.ranks(usual=["mpi2"])


def subclasses(module, base):
    found = vars(module).items()
    return [
        n for n, c in found if inspect.isclass(c) and issubclass(c, base) and c is not base and n[0] != "_"
    ]


def fit(net, optimizer, batch, steps=4, after=lambda: None):
    for step in range(steps):
        optimizer.zero_grad()
        (net(batch(step, 3)) - 1).square().mean().backward()
        optimizer.step()
        after()
    return list(net.parameters())


@pytest.mark.parametrize("name", subclasses(torch.optim, torch.optim.Optimizer))
def test_every_optimizer(name):
    def train(batch):
        sparse = name == "SparseAdam"
        net = nn.Embedding(30, 2, sparse=True, dtype=torch.float64) if sparse else mlp(3, 4, 2)
        params = [param for param in net.parameters() if param.dim() == 2 or name != "Muon"]
        extra = {"line_search_fn": "strong_wolfe", "max_iter": 3} if name == "LBFGS" else {}
        optimizer = getattr(torch.optim, name)(params, lr=0.05, **extra)
        for step in range(3):

            def closure(step=step):
                x = batch(step, 3)
                optimizer.zero_grad()
                loss = (net((x.abs() * 8).long().clamp(max=29) if sparse else x) - 1).square().mean()
                loss.backward()
                return loss

            optimizer.step(closure)
        return params

    assert_matches_one_process(train)


@pytest.mark.parametrize(
    "options", [{"foreach": True}, {"fused": True}, {"amsgrad": True, "maximize": True}], ids=str
)
def test_adam_variants(options):
    def train(batch):
        net = mlp(3, 4, 1)
        lr = 0.01 if "foreach" in options else torch.tensor(0.01)
        return fit(net, torch.optim.Adam(net.named_parameters(), lr=lr, **options), batch)

    assert_matches_one_process(train)


SCHEDULES = {
    "LambdaLR": lambda o: [lambda step: 1 / (1 + step)],
    "MultiplicativeLR": lambda o: [lambda step: 0.9],
    "StepLR": lambda o: [2],
    "MultiStepLR": lambda o: [[1, 3]],
    "ExponentialLR": lambda o: [0.5],
    "CosineAnnealingLR": lambda o: [4],
    "CosineAnnealingWarmRestarts": lambda o: [2],
    "CyclicLR": lambda o: [0.01, 0.1, 2],
    "OneCycleLR": lambda o: [0.1, 10],
    "SequentialLR": lambda o: [[lr_scheduler.ConstantLR(o), lr_scheduler.ExponentialLR(o, 0.5)], [2]],
}


@pytest.mark.parametrize("name", subclasses(lr_scheduler, lr_scheduler.LRScheduler))
@pytest.mark.thorough
def test_every_scheduler(name):
    def train(batch):
        net = mlp(3, 4, 1)
        optimizer = torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.9)
        if name == "ChainedScheduler":
            scheduler = lr_scheduler.ChainedScheduler([lr_scheduler.StepLR(optimizer, 2)])
        else:
            scheduler = getattr(lr_scheduler, name)(optimizer, *SCHEDULES.get(name, lambda o: [])(optimizer))
        metric = [1.0] if name == "ReduceLROnPlateau" else []
        return fit(net, optimizer, batch, after=lambda: scheduler.step(*metric))

    assert_matches_one_process(train)


def test_a_plateau_scheduler_on_a_local_metric_follows_rank_0():
    w = weight(0.0)
    optimizer = torch.optim.SGD([w], lr=1)
    scheduler = lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
    with warns_on_main(r"disagree on .* lr \(0.5, 1") as warnings:
        for step in range(4):
            optimizer.zero_grad()
            (w * of_rank(0, 2)).sum().backward()
            optimizer.step()
            scheduler.step(of_rank(1.0, -step))
    assert w.item() == -(1 + 1 + 0.5 + 0.25)
    assert warnings is None or len(warnings) == 1


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("clip", [False, True])
def test_an_overflow_on_one_rank_skips_the_step_on_all(fused, clip):
    w = torch.zeros(2, requires_grad=True)
    optimizer = torch.optim.SGD([w], lr=1, fused=fused)
    scaler = torch.amp.GradScaler("cpu", init_scale=8)
    for gradients in [([1.0, 1], [torch.inf, 1]), ([3.0, 0], [0.0, 4])]:
        optimizer.zero_grad()
        scaler.scale((w * torch.tensor(of_rank(*gradients))).sum()).backward()
        if clip:
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_([w], 1)
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 4
    assert w.tolist() == pytest.approx([-0.6, -0.8] if clip else [-1.5, -2], abs=1e-6)


def test_autocast():
    def train(batch):
        net = mlp(3, 4, 1, dtype=torch.float32)
        forward = torch.autocast("cpu", torch.bfloat16)(lambda x: net(x.float()))
        optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
        for step in range(3):
            optimizer.zero_grad()
            (forward(batch(step, 3)).float() - 1).square().mean().backward()
            optimizer.step()
        return list(net.parameters())

    assert_matches_one_process(train, tolerance=5e-3)


REPARAMETRISATIONS = {
    "weight_norm": parametrizations.weight_norm,
    "spectral_norm": parametrizations.spectral_norm,
    "old_spectral_norm": nn.utils.spectral_norm,
    "orthogonal": parametrizations.orthogonal,
    "prune": lambda layer: prune.random_unstructured(layer, "weight", 0.5),
}


@pytest.mark.parametrize("name", REPARAMETRISATIONS)
def test_reparametrisations(name):
    def train(batch):
        net = mlp(3, 4, 1)
        REPARAMETRISATIONS[name](net[0])
        return fit(net, torch.optim.Adam(net.parameters(), lr=0.01), batch) + list(net.buffers())

    assert_matches_one_process(train)


def test_parameters_rebound_from_a_vector():
    def train(batch):
        net = mlp(3, 4, 1)

        def shrink():
            nn.utils.vector_to_parameters(
                0.9 * nn.utils.parameters_to_vector(net.parameters()), net.parameters()
            )

        return fit(net, torch.optim.Adam(net.parameters(), lr=0.01), batch, after=shrink)

    assert_matches_one_process(train)


def test_frozen_then_unfrozen_and_added_parameters():
    def train(batch):
        net = mlp(3, 4, 4, 1)
        net[0].requires_grad_(False)
        optimizer = torch.optim.AdamW(net[:3].parameters(), lr=0.01)
        fit(net, optimizer, batch)
        net[0].requires_grad_(True)
        optimizer.add_param_group({"params": net[4].parameters(), "lr": 0.1})
        return fit(net, optimizer, batch)

    assert_matches_one_process(train)


def test_weight_averaging():
    def train(batch):
        net = mlp(3, 4, 1)
        average = swa_utils.AveragedModel(net, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.5))
        optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
        swa = swa_utils.SWALR(optimizer, swa_lr=0.01)
        fit(net, optimizer, batch, after=lambda: (average.update_parameters(net), swa.step()))
        return list(average.parameters())

    assert_matches_one_process(train)


def test_channels_last_checkpointing_and_a_gradient_penalty():
    def train(batch):
        net = nn.Conv2d(2, 2, 2, dtype=torch.float64).to(memory_format=torch.channels_last)
        optimizer = torch.optim.Adam(net.parameters(), lr=0.01)
        for step in range(3):
            x = batch(step, 18).view(-1, 2, 3, 3).requires_grad_()
            y = checkpoint(lambda x: net(x).tanh(), x, use_reentrant=False)
            (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
            optimizer.zero_grad(set_to_none=False)
            (y.mean() + slope.square().mean()).backward()
            optimizer.step()
        return list(net.parameters())

    assert_matches_one_process(train)


def test_a_step_inside_the_backward_pass():
    def train(batch):
        net = mlp(3, 4, 1)
        optimizers = {param: torch.optim.Adam([param], lr=0.01) for param in net.parameters()}

        def step(param):
            optimizers[param].step()
            optimizers[param].zero_grad()

        for param in net.parameters():
            param.register_post_accumulate_grad_hook(step)
        for number in range(3):
            net(batch(number, 3)).square().mean().backward()
        return list(net.parameters())

    assert_matches_one_process(train)


def test_optimizers_of_ones_own():
    class Lookahead(torch.optim.Optimizer):
        def __init__(self, params):
            super().__init__(params, {"lr": 0.01})
            self.inner = torch.optim.Adam(self.param_groups)

        @torch.no_grad()
        def step(self, closure=None):
            self.inner.step()
            for param in self.param_groups[0]["params"]:
                param.sub_(param.grad.clamp(-0.1, 0.1), alpha=0.1)

    def train(batch):
        net = mlp(3, 4, 1)
        return fit(net, Lookahead(net.parameters()), batch)

    assert_matches_one_process(train)


@pytest.mark.filterwarnings("ignore:.*initialised after its optimizer")
def test_lazy_modules():
    net = nn.Sequential(nn.LazyLinear(4, dtype=torch.float64), mlp(4, 1))
    fit(net, torch.optim.Adam(net.parameters(), lr=0.01), samples, after=lambda: assert_same_everywhere(net))


@pytest.mark.ranks(via=["mpi"])
@pytest.mark.parametrize("part", ["module", "step", "update"])
@pytest.mark.thorough
def test_compile(part):
    def train(batch):
        torch.compiler.reset()
        net = mlp(3, 4, 1)
        optimizer = torch.optim.Adam(net.parameters(), lr=0.01)

        def compiled(name, function):
            return torch.compile(function, backend="aot_eager") if name == part else function

        forward, step = compiled("module", net), compiled("step", optimizer.step)

        def update(x):
            optimizer.zero_grad()
            forward(x).square().mean().backward()
            nn.utils.clip_grad_norm_(net.parameters(), 0.05)
            step()

        update = compiled("update", update)
        for number in range(4):
            update(batch(number, 3))
        return list(net.parameters())

    assert_matches_one_process(train, tolerance=1e-7)  # Compiled, Adam counts its steps in float32.


def test_what_is_refused():
    with pytest.raises(hvdrl.UnsupportedError, match=r"SGD\(differentiable=True\) is not supported"):
        torch.optim.SGD([weight(0.0)], differentiable=True)
    with pytest.raises(hvdrl.UnsupportedError, match="DistributedDataParallel cannot be used"):
        nn.parallel.DistributedDataParallel(mlp(1, 1))


@pytest.mark.ranks(job=False)
@pytest.mark.parametrize(("scale", "factor"), [("none", 1), ("linear", 2), ("sqrt", 2**0.5), (3, 3)])
def test_lr_scale(scale, factor):
    @hvdrl.distribute(lr_scale=scale)
    def train():
        w = weight(0.0)
        optimizer = torch.optim.SGD([w], lr=1)
        scheduler = lr_scheduler.ExponentialLR(optimizer, 0.5)
        for _ in range(2):
            optimizer.zero_grad()
            (w * of_rank(0, 2)).sum().backward()
            optimizer.step()
            scheduler.step()
        return w.item(), optimizer.state_dict()["param_groups"][0]["lr"]

    assert train() == (pytest.approx(-1.5 * factor), 0.25)
