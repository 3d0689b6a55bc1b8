"""TorchRL's SAC loss, collector and replay buffer on its own Pendulum. The script never imports hvdrl.

hvdrl run -np 2 examples/torchrl_pendulum.py
"""

import argparse

import torch
from tensordict.nn import NormalParamExtractor, TensorDictModule, TensorDictSequential
from torchrl import envs
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer
from torchrl.modules import MLP, ProbabilisticActor, TanhNormal, ValueOperator
from torchrl.objectives import SACLoss, SoftUpdate

EPISODE_STEPS, FRAMES_PER_BATCH, UPDATES_PER_BATCH = 200, 200, 50


class Observe(torch.nn.Module):
    def forward(self, angle: torch.Tensor, speed: torch.Tensor) -> torch.Tensor:
        return torch.stack([angle.cos(), angle.sin(), speed / 8], dim=-1)


def pendulum(seed: int) -> envs.EnvBase:
    env = envs.TransformedEnv(envs.PendulumEnv(), envs.StepCounter(EPISODE_STEPS))
    env.set_seed(seed)
    return env


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frames", type=int, default=12_000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    torch.manual_seed(args.seed)
    env = pendulum(args.seed)
    features = TensorDictModule(Observe(), ["th", "thdot"], ["observation"])
    head = torch.nn.Sequential(
        MLP(3, 2, num_cells=[64, 64], activation_class=torch.nn.ReLU), NormalParamExtractor()
    )
    actor = ProbabilisticActor(
        TensorDictSequential(features, TensorDictModule(head, ["observation"], ["loc", "scale"])),
        ["loc", "scale"],
        spec=env.action_spec,
        distribution_class=TanhNormal,
        distribution_kwargs={"low": -2.0, "high": 2.0},
    )
    value = ValueOperator(
        MLP(4, 1, num_cells=[64, 64], activation_class=torch.nn.ReLU), ["observation", "action"]
    )
    loss = SACLoss(actor, TensorDictSequential(features, value), alpha_init=0.2)
    loss.make_value_estimator(gamma=0.98)
    optimizer, targets = torch.optim.Adam(loss.parameters(), lr=3e-3), SoftUpdate(loss, tau=0.05)
    replay = TensorDictReplayBuffer(storage=LazyTensorStorage(args.frames), batch_size=128)

    collector = Collector(env, actor, frames_per_batch=FRAMES_PER_BATCH, total_frames=args.frames)
    for batch in collector:
        replay.extend(batch.select("th", "thdot", "action", "next").exclude(("next", "params")))
        for _ in range(UPDATES_PER_BATCH):
            losses = loss(replay.sample())
            optimizer.zero_grad()
            (losses["loss_actor"] + losses["loss_qvalue"] + losses["loss_alpha"]).backward()
            optimizer.step()
            targets.step()
    collector.shutdown()

    torch.save(actor.state_dict(), "torchrl_sac.pt")
    test = pendulum(10_000)
    with torch.no_grad(), envs.set_exploration_type(envs.ExplorationType.DETERMINISTIC):
        returns = [test.rollout(EPISODE_STEPS, actor)["next", "reward"].sum() for _ in range(5)]
    print(f"mean return: {torch.stack(returns).mean():.1f}")


if __name__ == "__main__":
    main()
