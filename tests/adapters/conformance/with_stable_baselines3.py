from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env


def train():
    envs = make_vec_env("CartPole-v1", 2, seed=0, monitor_dir="episodes")
    model = PPO("MlpPolicy", envs, n_steps=16, batch_size=16, n_epochs=2, target_kl=0.5, seed=0, device="cpu")
    model.learn(64).save("agent")


def load():
    assert PPO.load("agent", device="cpu").num_timesteps == 64
