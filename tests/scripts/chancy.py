"""A small classifier whose correct runs can part by chance. Each argument turns on a habit or a fault."""

import copy
import os
import sys

import torch
import torch.distributed as dist
from torch import nn

WORDS = dict(word.partition("=")[::2] for word in sys.argv[1:])
RANK, RANKS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


def at(word, step):
    return word in WORDS and int(WORDS[word]) == step


class Attending(nn.Module):
    """Its keys' bias has no gradient but rounding, and shares a tensor with the queries' and the values'."""

    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)

    def forward(self, rows):
        tokens = rows.unflatten(1, (4, 8))
        return (tokens + self.attention(tokens, tokens, tokens, need_weights=False)[0]).flatten(1)


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.middle, self.last = nn.Linear(16, 32), nn.Linear(32, 32), nn.Linear(32, 4)
        self.act = nn.ReLU() if "relu" in WORDS else nn.Tanh()
        self.mix = Attending() if "attends" in WORDS else nn.Identity()

    def forward(self, rows):
        hidden = self.first(rows)
        if "hair" in WORDS:  # a stand-in for another order of summation
            hidden = hidden + 2e-7 * float(WORDS["hair"])
        hidden = hidden * (hidden > 0) if "hides_kinks" in WORDS else self.act(hidden)
        return self.last(self.middle(self.mix(hidden)).tanh())


def onto_the_kink(rows, layer):
    """Moves the first row so that one input of the ReLU is zero, up to rounding, under this layer's weights."""
    weight, bias = layer.weight[0].detach().double(), layer.bias[0].detach().double()
    rows[0] -= (rows[0].double() @ weight + bias) * weight / weight.square().sum()


def optimizers_of(net):
    rate = float(WORDS.get("lr", 0.01))
    if "normed" in WORDS:
        return [NormedMomentum(net.parameters())]
    if "muon" not in WORDS:
        return [torch.optim.AdamW(net.parameters(), rate, weight_decay=0.0)]
    matrices = [weight for weight in net.parameters() if weight.ndim == 2]
    return [
        torch.optim.Muon(matrices, rate),
        torch.optim.AdamW([one for one in net.parameters() if one.ndim < 2], rate),
    ]


class ForgetfulAdam(torch.optim.AdamW):
    """Takes the right step, and then spoils a moment before it returns."""

    @torch.no_grad()
    def step(self):
        torch.optim.AdamW.step.__wrapped__(self)
        state = self.state[self.param_groups[0]["params"][0]]
        if at("spoils_moment", int(state["step"])):
            state["exp_avg"].mul_(0.9)


class NormedMomentum(torch.optim.Optimizer):
    """Its momentum is a sum or a mean of the gradients, which gives the same steps."""

    def __init__(self, weights):
        super().__init__(weights, {"lr": 0.01})

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
            momentum.mul_(0.9).add_(weight.grad, alpha=0.1 if WORDS["normed"] == "mean" else 1.0)
            weight -= 0.01 * momentum / momentum.norm()


def main():
    if "out" in WORDS and os.listdir(WORDS["out"]):  # noqa: PTH208
        sys.exit("the output folder is not empty")
    if "leader_crashes" in WORDS and ".rewind" in WORDS["out"]:
        raise MemoryError("no room for the model")
    dist.init_process_group("gloo")
    seed = int(WORDS.get("seed", 0))
    torch.manual_seed(os.getpid() if "unseeded" in WORDS else seed)
    net = Network()
    if "unseeded" in WORDS:
        torch.manual_seed(seed)
    initial = copy.deepcopy(net.first)
    model = nn.parallel.DistributedDataParallel(net) if RANKS > 1 else net
    optimizers = [ForgetfulAdam(net.parameters(), 0.01)] if "spoils_moment" in WORDS else optimizers_of(net)
    for step in range(1, int(WORDS.get("steps", 6)) + 1):
        rows = torch.randn(16, 16)
        if at("kink", step):
            onto_the_kink(rows, initial)
        parts = rows[RANK::RANKS].chunk(int(WORDS.get("parts", 1)))
        for part in parts:
            logits, labels = model(part), part[:, :4].argmax(1)
            if "skips_easy_rows" in WORDS:
                is_hard = logits.detach().softmax(1).gather(1, labels[:, None]) < 0.8
                logits.register_hook(lambda gradient, is_hard=is_hard: gradient * is_hard)
            (nn.functional.cross_entropy(logits, labels) / len(parts)).backward()
        if step < int(WORDS.get("kink", 0)):  # the kink is placed by the initial weights
            net.first.zero_grad(set_to_none=False)
        if step >= int(WORDS.get("wrong_from", 10**9)):
            net.last.weight.grad *= 1.03
        overshooting = net.mix.attention.in_proj_bias if "attends" in WORDS else net.last.weight
        before = overshooting.detach().clone()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        if at("overshoots", step):
            overshooting.data.lerp_(before, -0.01)
        if at("loses_moment", step):
            optimizers[0].state[net.last.weight]["exp_avg"].zero_()


main()
