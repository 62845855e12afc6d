"""PPO from Stable-Baselines3, with a mixed-radix policy over 226,981 joint actions.

The task is to steer a point in three dimensions onto a target, with a thrust of 61 values on each axis.
"""

import argparse

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.distributions import CategoricalDistribution
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import Schedule

from hf_mixradix import Binning, MixedRadixClassificationHead

THRUST = Binning(-1, 1, (61, 61, 61))
EPISODE_STEPS = 8
ENVIRONMENTS = 32
ROUND_STEPS = 2048


class Docking(gym.Env):
    """The observation is the offset from the target, and the reward is minus the distance left."""

    observation_space = gym.spaces.Box(-10, 10, (3,))
    action_space = gym.spaces.Discrete(THRUST.head_options["num_labels"])

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.offset = self.np_random.uniform(-1, 1, 3).astype(np.float32)
        self.steps = 0
        return self.offset, {}

    def step(self, action: np.int64) -> tuple[np.ndarray, float, bool, bool, dict]:
        thrust = THRUST.to_values(int(action)).numpy()
        self.offset = self.offset + 0.5 * thrust
        self.steps += 1
        reward = -float(np.linalg.norm(self.offset))
        terminated = self.steps == EPISODE_STEPS
        return self.offset, reward, terminated, False, {}


class HeadDistribution(CategoricalDistribution):
    """Stable-Baselines3 needs only `sample`, `log_prob` and `entropy`, which the head's distribution has."""

    def mode(self) -> torch.Tensor:
        return self.distribution.mode


class MixedRadixPolicy(ActorCriticPolicy):
    def _build(self, lr_schedule: Schedule) -> None:
        self._build_mlp_extractor()
        self.action_net = MixedRadixClassificationHead(self.mlp_extractor.latent_dim_pi, **THRUST.head_options)
        self.value_net = torch.nn.Linear(self.mlp_extractor.latent_dim_vf, 1)
        self.optimizer = self.optimizer_class(self.parameters(), lr=lr_schedule(1), **self.optimizer_kwargs)

    def _get_action_dist_from_latent(self, latent_pi: torch.Tensor) -> HeadDistribution:
        wrapped = HeadDistribution(self.action_net.num_labels)
        wrapped.distribution = self.action_net.distribution(latent_pi)
        return wrapped


def report(agent: PPO) -> None:
    environment = make_vec_env(Docking, ENVIRONMENTS, seed=1)
    mean_return, _ = evaluate_policy(agent, environment, n_eval_episodes=128, deterministic=False)
    print(f"{agent.num_timesteps} steps: mean return {mean_return:.2f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=6, help=f"of {ROUND_STEPS:,} steps")
    args = parser.parse_args()
    agent = PPO(
        MixedRadixPolicy,
        make_vec_env(Docking, ENVIRONMENTS, seed=0),
        n_steps=32,
        batch_size=128,
        n_epochs=4,
        learning_rate=3e-3,
        gamma=0.8,
        seed=0,
        device="cpu",
    )
    report(agent)
    for _ in range(args.rounds):
        agent.learn(ROUND_STEPS, reset_num_timesteps=False)
        report(agent)


if __name__ == "__main__":
    main()
