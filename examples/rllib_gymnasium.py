"""RLlib's PPO on CartPole, or SAC with prioritised 3-step replay on Pendulum, in a script without hvdrl.

make setup-rllib
bash scripts/isolate.sh .venv-rllib/bin/hvdrl run -np 2 examples/rllib_gymnasium.py --algo sac
"""

import argparse
import os

from ray.rllib.algorithms import AlgorithmConfig, PPOConfig, SACConfig


def configure(algorithm: str) -> AlgorithmConfig:
    if algorithm == "ppo":
        ppo = PPOConfig().environment("CartPole-v1").rl_module(model_config={"fcnet_hiddens": [64, 64]})
        return ppo.training(lr=1e-3, train_batch_size_per_learner=1000, num_epochs=6, vf_loss_coeff=0.01)
    sac = SACConfig().environment("Pendulum-v1").rl_module(model_config={"fcnet_hiddens": [64, 64]})
    return sac.reporting(min_sample_timesteps_per_iteration=200, min_time_s_per_iteration=0).training(
        replay_buffer_config={
            "type": "PrioritizedEpisodeReplayBuffer",
            "capacity": 100_000,
            "alpha": 0.6,
            "beta": 0.4,
        },
        n_step=3,
        actor_lr=1e-3,
        critic_lr=3e-3,
        train_batch_size_per_learner=64,
        num_steps_sampled_before_learning_starts=200,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--algo", choices=["ppo", "sac"], default="ppo")
    parser.add_argument("--iterations", type=int, default=20)
    parser.add_argument("--env-runners", type=int, default=0, help="processes that sample, on each rank")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    config = configure(args.algo).env_runners(num_env_runners=args.env_runners).debugging(seed=args.seed)
    algorithm = config.reporting(metrics_num_episodes_for_smoothing=5).build_algo()
    for iteration in range(1, args.iterations + 1):
        score = algorithm.train()["env_runners"].get("episode_return_mean", float("nan"))
        print(f"iteration {iteration}: {score:.1f}", flush=True)
    print(f"mean return: {score:.1f}")
    algorithm.save_to_path(os.path.abspath("rllib_checkpoint"))
    algorithm.stop()


if __name__ == "__main__":
    main()
