"""PPO from Stable-Baselines3, with a mixed-radix policy over 226,981 joint actions.

The task is to steer a point in three dimensions onto a target, with a thrust of 61 levels on each axis.
"""

import argparse
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.distributions import CategoricalDistribution
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.policies import ActorCriticPolicy

from hf_mixradix import Binning, MixedRadixClassificationHead

THRUST = Binning(-1, 1, (61, 61, 61))


class Docking(gym.Env):
    """The observation is the offset from the target, and the reward is minus the distance left."""

    observation_space = gym.spaces.Box(-10, 10, (3,))
    action_space = gym.spaces.Discrete(THRUST.head_options["num_labels"])

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.offset, self.steps = self.np_random.uniform(-1, 1, 3).astype(np.float32), 0
        return self.offset, {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self.offset, self.steps = self.offset + 0.5 * THRUST.to_values(int(action)).numpy(), self.steps + 1
        return self.offset, -float(np.linalg.norm(self.offset)), self.steps == 8, False, {}


class HeadDistribution(CategoricalDistribution):
    """Stable-Baselines3 needs only `sample`, `log_prob` and `entropy`, which the head's distribution has."""

    def mode(self) -> torch.Tensor:
        return self.distribution.mode


class MixedRadixPolicy(ActorCriticPolicy):
    def _build(self, lr_schedule: Any) -> None:
        self._build_mlp_extractor()
        self.action_net = MixedRadixClassificationHead(self.mlp_extractor.latent_dim_pi, **THRUST.head_options)
        self.value_net = torch.nn.Linear(self.mlp_extractor.latent_dim_vf, 1)
        self.optimizer = self.optimizer_class(self.parameters(), lr=lr_schedule(1), **self.optimizer_kwargs)

    def _get_action_dist_from_latent(self, latent_pi: torch.Tensor) -> HeadDistribution:
        wrapped = HeadDistribution(self.action_net.num_labels)
        wrapped.distribution = self.action_net.distribution(latent_pi)
        return wrapped


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=6, help="of 2,048 steps")
    args = parser.parse_args()
    options = {"n_steps": 32, "batch_size": 128, "n_epochs": 4, "learning_rate": 3e-3, "gamma": 0.8}
    agent = PPO(MixedRadixPolicy, make_vec_env(Docking, 32, seed=0), seed=0, device="cpu", **options)
    for finished in range(args.rounds + 1):
        if finished:
            agent.learn(2048, reset_num_timesteps=False)
        mean, _ = evaluate_policy(agent, make_vec_env(Docking, 32, seed=1), 128, deterministic=False)
        print(f"{agent.num_timesteps} steps: mean return {mean:.2f}", flush=True)


if __name__ == "__main__":
    main()
