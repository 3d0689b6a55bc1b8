"""EfficientZero or MuZero on CartPole, through LightZero's own entry point, in a script without hvdrl.

It takes LightZero's configuration, and makes it small enough for a CPU. It stops once 20 episodes average 195.

make setup-lightzero
.venv-lightzero/bin/hvdrl run -np 2 --checkpoint-every 100 --keep-last 2 examples/lightzero_cartpole.py
"""

import argparse
from importlib import import_module

from lzero.entry import train_muzero


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--algo", choices=["efficientzero", "muzero"], default="efficientzero")
    parser.add_argument("--updates", type=int, default=4000, help="the most that it takes")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    zoo = import_module(f"zoo.classic_control.cartpole.config.cartpole_{args.algo}_config")
    config, create = zoo.main_config, zoo.create_config
    config.exp_name = f"cartpole_{args.algo}"
    create.env_manager.type = "base"
    config.env.update(evaluator_env_num=20, n_evaluator_episode=20, stop_value=195)
    config.policy.update(evaluator_env_num=20, eval_freq=200, batch_size=64, num_simulations=16)
    config.policy.update(update_per_collect=min(100, args.updates), td_steps=10, target_update_freq=50)
    # With LightZero's batch norm and its rate of 0.003, the return swings for thousands of updates.
    config.policy.update(learning_rate=1e-3)
    config.policy.model.update(norm_type="LN")
    config.policy.model.update(dict.fromkeys(["proj_hid", "proj_out", "pred_hid", "pred_out"], 64))
    config.policy.model.update(support_scale=20, reward_support_size=41, value_support_size=41)
    train_muzero([config, create], seed=args.seed, max_train_iter=args.updates)


if __name__ == "__main__":
    main()
