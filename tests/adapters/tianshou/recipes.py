"""A small agent for each of Tianshou's algorithms."""

from functools import partial

import gymnasium as gym
import numpy as np
import torch
from tianshou import algorithm as ts
from tianshou.algorithm.imitation import bcq, discrete_bcq, imitation_base
from tianshou.algorithm.modelbased.psrl import PSRLPolicy
from tianshou.algorithm.modelfree import (
    bdqn,
    c51,
    ddpg,
    discrete_sac,
    dqn,
    fqf,
    iqn,
    qrdqn,
    redq,
    reinforce,
    sac,
)
from tianshou.algorithm.optim import AdamOptimizerFactory
from tianshou.data import Batch, ReplayBuffer
from tianshou.env import ContinuousToDiscrete
from tianshou.utils.net import continuous, discrete
from tianshou.utils.net.common import MLP, BranchingNet, EnsembleLinear, Net

adam = partial(AdamOptimizerFactory, lr=0.01)
TWO = {"action_space": gym.spaces.Discrete(2)}
BOX = {"action_space": gym.spaces.Box(-2.0, 2.0, (1,))}
TASKS = {
    "discrete": partial(gym.make, "CartPole-v1"),
    "continuous": partial(gym.make, "Pendulum-v1", max_episode_steps=10),
    "branching": lambda: ContinuousToDiscrete(gym.make("Pendulum-v1", max_episode_steps=10), 3),
}


def recorded(task, steps=120):
    """The same on every rank, at any time."""
    env, buffer = TASKS[task](), ReplayBuffer(steps)
    env.unwrapped.np_random = draw = np.random.Generator(np.random.PCG64(0))
    obs, _ = env.reset()
    for _ in range(steps):
        act = draw.integers(2) if task == "discrete" else draw.uniform(-1, 1, 1).astype("f")
        obs_next, rew, terminated, truncated, _ = env.step(act)
        buffer.add(
            Batch(obs=obs, act=act, rew=rew, terminated=terminated, truncated=truncated, obs_next=obs_next)
        )
        obs = env.reset()[0] if terminated or truncated else obs_next
    return buffer


def net(inputs, **options):
    return Net(state_shape=inputs, hidden_sizes=[8], **options)


def head(kind, inputs=4, **options):
    return kind(preprocess_net=net(inputs), action_shape=(2,) if inputs == 4 else (1,), **options)


def critic(**options):
    trunk = net(3, action_shape=1, concat=True, **options)
    return continuous.ContinuousCritic(preprocess_net=trunk, flatten_input=not options, **options)


def value_based(kind, policy, model, **options):
    return kind(policy=policy(model=model, **TWO), optim=adam(), target_update_freq=3, **options)


def on_policy(kind, **options):
    policy = reinforce.DiscreteActorPolicy(actor=head(discrete.DiscreteActor, softmax_output=False), **TWO)
    if kind is ts.Reinforce:
        return kind(policy=policy, optim=adam(), return_standardization=True)
    value = discrete.DiscreteCritic(preprocess_net=net(4))
    return kind(policy=policy, critic=value, optim=adam(), return_scaling=True, **options)


def actor_critic(kind, policy, value, **options):
    return kind(policy=policy, policy_optim=adam(), critic=value, critic_optim=adam(), **options)


def deterministic(kind):
    actor = head(continuous.ContinuousActorDeterministic, 3)
    return actor_critic(kind, ddpg.ContinuousDeterministicPolicy(actor=actor, **BOX), critic())


def gaussian(policy):
    return policy(actor=head(continuous.ContinuousActorProbabilistic, 3, unbounded=True), **BOX)


def alpha():
    return sac.AutoAlpha(-1.0, 0.0, adam())


def q_learning():
    return value_based(ts.DQN, dqn.DiscreteQLearningPolicy, net(4, action_shape=2))


def curious(kind, wrapped):
    model = discrete.IntrinsicCuriosityModule(
        feature_net=MLP(input_dim=4, output_dim=8), feature_dim=8, action_dim=2
    )
    scales = {"lr_scale": 1.0, "reward_scale": 0.1, "forward_loss_weight": 0.2}
    return kind(wrapped_algorithm=wrapped, model=model, optim=adam(), **scales)


def fully_parameterised():
    model = head(discrete.FullQuantileFunction)
    fractions = discrete.FractionProposalNetwork(4, model.input_dim)
    policy = fqf.FQFPolicy(model=model, fraction_model=fractions, **TWO)
    return ts.FQF(policy=policy, optim=adam(), fraction_optim=adam(), num_fractions=4)


def batch_constrained():
    vae = continuous.VAE(
        encoder=MLP(input_dim=4, hidden_sizes=[8]),
        decoder=MLP(input_dim=5, output_dim=1),
        hidden_dim=8,
        latent_dim=2,
        max_action=2.0,
    )
    perturbation = continuous.Perturbation(preprocess_net=net(4, action_shape=1), max_action=2.0)
    policy = bcq.BCQPolicy(actor_perturbation=perturbation, critic=critic(), vae=vae, **BOX)
    return ts.BCQ(policy=policy, actor_perturbation_optim=adam(), critic_optim=adam(), vae_optim=adam())


def adversarial():
    policy = reinforce.ProbabilisticActorPolicy(
        actor=head(continuous.ContinuousActorProbabilistic, 3, unbounded=True),
        dist_fn=lambda out: torch.distributions.Independent(torch.distributions.Normal(*out), 1),
        **BOX,
    )
    expert = {"expert_buffer": recorded("continuous"), "disc_net": critic(), "disc_optim": adam()}
    return ts.GAIL(
        policy=policy, critic=continuous.ContinuousCritic(preprocess_net=net(3)), optim=adam(), **expert
    )


def posterior_sampling():
    priors = {"trans_count_prior": np.ones((2, 2, 2)), "rew_mean_prior": np.zeros((2, 2))}
    return ts.PSRL(policy=PSRLPolicy(**priors, rew_std_prior=np.ones((2, 2)), **TWO))


def atoms(count, **options):
    return net(4, action_shape=2, num_atoms=count, **options)


def noisy_atoms():
    layer = discrete.NoisyLinear
    return atoms(51, softmax=True, dueling_param=({"linear_layer": layer}, {"linear_layer": layer}))


def imitation(kind):
    return kind(policy=imitation_base.ImitationPolicy(actor=net(4, action_shape=2), **TWO), optim=adam())


DISCRETE = {
    "DQN": q_learning,
    "C51": lambda: value_based(ts.C51, c51.C51Policy, atoms(51, softmax=True)),
    "RainbowDQN": lambda: value_based(ts.RainbowDQN, c51.C51Policy, noisy_atoms()),
    "QRDQN": lambda: value_based(ts.QRDQN, qrdqn.QRDQNPolicy, atoms(5), num_quantiles=5),
    "IQN": lambda: value_based(ts.IQN, iqn.IQNPolicy, head(discrete.ImplicitQuantileNetwork)),
    "FQF": fully_parameterised,
    **{name: partial(on_policy, getattr(ts, name)) for name in ("Reinforce", "A2C", "PPO", "NPG", "TRPO")},
    "PSRL": posterior_sampling,
    "DiscreteSAC": lambda: actor_critic(
        ts.DiscreteSAC,
        discrete_sac.DiscreteSACPolicy(actor=head(discrete.DiscreteActor, softmax_output=False), **TWO),
        discrete.DiscreteCritic(preprocess_net=net(4), last_size=2),
        alpha=alpha(),
    ),
    "OffPolicyImitationLearning": partial(imitation, ts.OffPolicyImitationLearning),
    "DiscreteBCQ": lambda: value_based(
        ts.DiscreteBCQ,
        partial(discrete_bcq.DiscreteBCQPolicy, imitator=head(discrete.DiscreteActor)),
        head(discrete.DiscreteActor),
    ),
    "DiscreteCQL": lambda: value_based(ts.DiscreteCQL, qrdqn.QRDQNPolicy, atoms(5), num_quantiles=5),
    "DiscreteCRR": lambda: ts.DiscreteCRR(
        policy=reinforce.DiscreteActorPolicy(actor=head(discrete.DiscreteActor, softmax_output=False), **TWO),
        critic=discrete.DiscreteCritic(preprocess_net=net(4), last_size=2),
        optim=adam(),
    ),
    "ICMOffPolicyWrapper": lambda: curious(ts.ICMOffPolicyWrapper, q_learning()),
    "ICMOnPolicyWrapper": lambda: curious(ts.ICMOnPolicyWrapper, on_policy(ts.PPO)),
}
CONTINUOUS = {
    **{name: partial(deterministic, getattr(ts, name)) for name in ("DDPG", "TD3", "TD3BC")},
    "SAC": lambda: actor_critic(ts.SAC, gaussian(sac.SACPolicy), critic(), alpha=alpha()),
    "CQL": lambda: actor_critic(ts.CQL, gaussian(sac.SACPolicy), critic(), alpha=alpha()),
    "REDQ": lambda: actor_critic(
        ts.REDQ,
        gaussian(redq.REDQPolicy),
        critic(linear_layer=partial(EnsembleLinear, 3)),
        ensemble_size=3,
        actor_delay=2,
        alpha=alpha(),
    ),
    "BCQ": batch_constrained,
    "GAIL": adversarial,
}


def branching():
    widths = {f"{part}_hidden_sizes": [8] for part in ("common", "value", "action")}
    model = BranchingNet(state_shape=3, num_branches=1, action_per_branch=3, **widths)
    return ts.BDQN(
        policy=bdqn.BDQNPolicy(model=model, action_space=TASKS["branching"]().action_space), optim=adam()
    )


def two_players():
    """Tic-tac-toe: DQN against the random player."""
    model = Net(state_shape=(3, 3, 2), action_shape=9, hidden_sizes=[8])
    space = {"action_space": gym.spaces.Discrete(9)}
    learner = ts.DQN(policy=dqn.DiscreteQLearningPolicy(model=model, **space), optim=adam())
    players = [learner, ts.MARLRandomDiscreteMaskedOffPolicyAlgorithm(**space)]
    return ts.MultiAgentOffPolicyAlgorithm(algorithms=players, env=tic_tac_toe())


def tic_tac_toe():
    from pettingzoo.classic.tictactoe.tictactoe import env
    from tianshou.env import PettingZooEnv

    return PettingZooEnv(env())


TASKS["game"] = tic_tac_toe
RECIPES = {
    **{name: ("discrete", make) for name, make in DISCRETE.items()},
    **{name: ("continuous", make) for name, make in CONTINUOUS.items()},
    "BDQN": ("branching", branching),
    "MultiAgentOffPolicyAlgorithm": ("game", two_players),
    "MARLRandomDiscreteMaskedOffPolicyAlgorithm": ("game", two_players),
}
