import optuna
import torch


def objective(trial):
    net = torch.nn.Linear(3, 1)
    optimizer = torch.optim.SGD(net.parameters(), lr=trial.suggest_float("rate", 0.01, 0.1))
    for _ in range(4):
        optimizer.zero_grad()
        loss = net(torch.randn(8, 3)).square().mean()
        loss.backward()
        optimizer.step()
    return loss.item()


def train():
    torch.manual_seed(0)
    sampler = optuna.samplers.TPESampler(seed=0)
    study = optuna.create_study(study_name="rates", storage="sqlite:///study.db", sampler=sampler)
    study.optimize(objective, n_trials=3)


def load():
    assert len(optuna.load_study(study_name="rates", storage="sqlite:///study.db").trials) == 3
