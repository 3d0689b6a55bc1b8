"""A loss module and a batch for each of TorchRL's losses."""

import contextlib
import doctest
import io
from functools import partial

import gymnasium as gym
import torch
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictSequential
from tensordict.nn import TensorDictModule as Wired
from torch import nn
from torchrl import envs, modules, objectives
from torchrl.data import Composite, OneHot, Unbounded
from torchrl.envs.model_based.dreamer import DreamerEnv
from torchrl.modules.models.tdmpc2 import TdMpc2QEnsemble


class Pendulum(envs.EnvBase):
    """Gymnasium's. TorchRL's own wrapper refuses Gymnasium 1.0, which d3rlpy pins."""

    def __init__(self):
        super().__init__()
        self.task = gym.make("Pendulum-v1")
        self.observation_spec, self.action_spec = Composite(observation=Unbounded(3)), Unbounded(1)
        self.reward_spec = Unbounded(1)

    def _set_seed(self, seed):
        self.task.reset(seed=seed)

    def _reset(self, tensordict):
        return TensorDict(observation=self.task.reset()[0])

    def _step(self, tensordict):
        observation, reward, *_ = self.task.step(tensordict["action"].detach().numpy())
        return TensorDict(observation=observation, reward=torch.tensor([reward]).float(), done=[False])


def actor(key="observation"):
    network = nn.Sequential(nn.Linear(3, 2), NormalParamExtractor())
    return modules.ProbabilisticActor(
        Wired(network, [key], ["loc", "scale"]),
        ["loc", "scale"],
        distribution_class=modules.IndependentNormal,
        return_log_prob=True,
    )


def wired(inputs, outputs, in_keys, out_keys):
    return Wired(modules.MLP(inputs, outputs, num_cells=[8]), in_keys, out_keys)


def value():
    return modules.ValueOperator(nn.Linear(3, 1), in_keys=["observation"])


def transitions(*shape, **more):
    ended = torch.zeros(*shape, 1, dtype=torch.bool)
    following = {"observation": torch.randn(*shape, 3), "reward": torch.randn(*shape, 1)}
    following |= {"done": ended, "terminated": ended}
    return TensorDict({"observation": torch.randn(*shape, 3), "next": following, **more}, shape[:1])


def acted(policy, *shape):
    with torch.no_grad():
        batch = policy(transitions(*shape))
    return batch.update({"advantage": torch.randn(*shape, 1), "value_target": torch.randn(*shape, 1)})


def on_policy(kind, *shape, **options):
    policy = actor()
    return kind(policy, value(), **options), partial(acted, policy, *shape)


def q_learning(kind, **options):
    policy = modules.QValueActor(nn.Linear(3, 2), in_keys=["observation"], spec=OneHot(2))
    return kind(policy, action_space="one-hot", **options), partial(acted, policy, 8)


def distributional():
    network = modules.MLP(3, (5, 2), num_cells=[8])
    policy = modules.DistributionalQValueActor(network, torch.linspace(-1, 1, 5), spec=OneHot(2))
    return objectives.DistributionalDQNLoss(policy, gamma=0.9), partial(acted, policy, 8)


def sequence_model(kind, policy, **options):
    return kind(policy, **options), lambda: transitions(
        8, action=torch.randn(8, 1), action_target=torch.randn(8, 1)
    )


def discriminator():
    network = modules.MLP(4, 1, num_cells=[8], activate_last_layer=True, activation_class=nn.Sigmoid)
    loss = objectives.GAILLoss(Wired(network, ["observation", "action"], ["d_logits"]))
    keys = {"action": 1, "collector_observation": 3, "collector_action": 1}
    return loss, lambda: transitions(8, **{key: torch.randn(8, width) for key, width in keys.items()})


def dreamer_value():
    return objectives.DreamerValueLoss(value()), lambda: transitions(8, 4, lambda_target=torch.randn(8, 4, 1))


class Imagine(nn.Linear):
    def forward(self, observation):
        *latents, reward, pixel = super().forward(observation).split(1, dim=-1)
        return latents[0], latents[1].exp(), latents[2], latents[3].exp(), reward, pixel[..., None, None]


def dreamer_model():
    keys = ["prior_mean", "prior_std", "posterior_mean", "posterior_std", "reward", "reco_pixels"]
    transition = TensorDictSequential(Wired(Imagine(3, 6), ["observation"], [("next", key) for key in keys]))
    model = modules.WorldModelWrapper(transition, wired(1, 1, [("next", "reward")], [("next", "reward")]))
    return objectives.DreamerModelLoss(model), lambda: transitions(8).set(
        ("next", "pixels"), torch.randn(8, 1, 1, 1)
    )


def dreamer_actor(kind):
    transition = wired(4, 3, ["state", "action"], ["state"])
    env = DreamerEnv(modules.WorldModelWrapper(transition, wired(3, 1, ["state"], ["reward"])), [3], [1])
    env.observation_spec = Composite(state=Unbounded(3), belief=Unbounded(1))
    env.state_spec, env.action_spec, env.reward_spec = (
        env.observation_spec.clone(),
        Unbounded(1),
        Unbounded(1),
    )
    loss = kind(actor("state"), wired(3, 1, ["state"], ["state_value"]), env, imagination_horizon=3)
    return loss, lambda: TensorDict({"state": torch.randn(8, 3), "belief": torch.randn(8, 1)}, [8])


def action_chunks():
    heads = Wired(lambda x: (x[:, :2, None], x[:, 2:3], x[:, 3:]), ["out"], ["action_pred", "mu", "log_var"])
    loss = objectives.ACTLoss(TensorDictSequential(wired(3, 4, ["observation"], ["out"]), heads))
    return loss, lambda: transitions(8).set(loss.tensor_keys.action_chunk, torch.randn(8, 2, 1))


def flow_q_learning():
    flow = modules.FlowMatchingPolicy(nn.Linear(5, 1), action_dim=1)
    critic = wired(4, 1, ["observation", "action"], ["state_action_value"])
    loss = objectives.FQLLoss(flow, modules.OneStepPolicy(nn.Linear(4, 1), action_dim=1), critic)
    return loss, lambda: transitions(8, action=torch.rand(8, 1))


def world_model(reward_key, width):
    encoder = wired(3, 4, ["observation"], ["latent"])
    dynamics = wired(5, 4, ["latent", "action"], [("next", "latent")])
    return modules.WorldModel(
        encoder, dynamics, wired(4, width, [("next", "latent")], [("next", reward_key)])
    )


def latent_planning():
    keys = ["action", "mean", "log_std", "entropy", "scaled_entropy"]
    prior = Wired(
        lambda latent: latent[..., :1].tanh().repeat_interleave(5, -1).split(1, -1), ["latent"], keys
    )
    critics = TdMpc2QEnsemble(
        [modules.MLP(5, 7, num_cells=[8]) for _ in range(2)], num_bins=7, vmin=-3, vmax=3
    )
    loss = objectives.TdMpc2Loss(world_model("reward_logits", 7), prior, critics)
    return loss, lambda: transitions(8, 3, action=torch.randn(8, 3, 1)).auto_batch_size_(2)


def documented(kind):
    """The loss and the batch of the example in the installed class's docstring, with noise on the batch."""
    calls = []

    def catch(module, args):
        if type(module) is kind and args:
            calls.append((module, args[0].clone()))

    scope = {**vars(modules), **vars(objectives)}
    with nn.modules.module.register_module_forward_pre_hook(catch), contextlib.redirect_stdout(io.StringIO()):
        for example in doctest.DocTestParser().get_examples(kind.__doc__):
            if not calls:
                exec(example.source, scope)
    loss, batch = calls[0]
    return loss, lambda: batch.apply(
        lambda x: 0.9 * x.detach() + torch.rand_like(x) / 20 if x.is_floating_point() else x
    )


RECIPES = {
    **{
        name: partial(on_policy, getattr(objectives, name), 8)
        for name in ("PPOLoss", "ClipPPOLoss", "KLPENPPOLoss", "ReinforceLoss")
    },
    **{name: partial(on_policy, getattr(objectives, name), 8, 2) for name in ("IPPOLoss", "MAPPOLoss")},
    "DQNLoss": partial(q_learning, objectives.DQNLoss),
    "DiscreteCQLLoss": partial(q_learning, objectives.DiscreteCQLLoss),
    "DistributionalDQNLoss": distributional,
    "DTLoss": lambda: sequence_model(objectives.DTLoss, Wired(nn.Linear(3, 1), ["observation"], ["action"])),
    "OnlineDTLoss": lambda: sequence_model(objectives.OnlineDTLoss, actor(), target_entropy=-1.0),
    "GAILLoss": discriminator,
    "DreamerValueLoss": dreamer_value,
    "DreamerModelLoss": dreamer_model,
    **{
        name: partial(dreamer_actor, getattr(objectives, name))
        for name in ("DreamerActorLoss", "DreamerV3ActorLoss")
    },
    "ACTLoss": action_chunks,
    "FQLLoss": flow_q_learning,
    "TdMpc2Loss": latent_planning,
    "WorldModelLoss": lambda: (
        objectives.WorldModelLoss(world_model("reward", 1)),
        lambda: transitions(8, action=torch.randn(8, 1)),
    ),
}


def build(name):
    """Returns the loss, and a function that makes a batch."""
    return RECIPES.get(name, partial(documented, getattr(objectives, name)))()
