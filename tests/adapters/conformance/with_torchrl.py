import torch
from tensordict.nn import TensorDictModule
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer
from torchrl.envs import PendulumEnv
from torchrl.modules import ValueOperator
from torchrl.objectives import DDPGLoss, SoftUpdate


class Network(torch.nn.Linear):
    def forward(self, *inputs):
        return super().forward(torch.stack([part.reshape(inputs[0].shape) for part in inputs], dim=-1))


def build():
    return TensorDictModule(Network(2, 1), ["th", "thdot"], ["action"])


def train():
    torch.manual_seed(0)
    env, actor = PendulumEnv(), build()
    env.set_seed(0)
    loss = DDPGLoss(actor, ValueOperator(Network(3, 1), ["th", "thdot", "action"]))
    optimizer, targets = torch.optim.Adam(loss.parameters()), SoftUpdate(loss, tau=0.1)
    replay = TensorDictReplayBuffer(storage=LazyTensorStorage(100), batch_size=8)
    for batch in Collector(env, actor, frames_per_batch=10, total_frames=40):
        replay.extend(batch.select("th", "thdot", "action", "next").exclude(("next", "params")))
        losses = loss(replay.sample())
        optimizer.zero_grad()
        (losses["loss_actor"] + losses["loss_value"]).backward()
        optimizer.step()
        targets.step()
    torch.save(actor.state_dict(), "agent.pt")


def load():
    build().load_state_dict(torch.load("agent.pt"))
