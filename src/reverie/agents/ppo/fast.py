"""`ReferencePath` for MLP policies on the CPU, through the compiled kernels."""

import functools

import numpy as np

from reverie.agents.compiled import adam_arrays, add_linear, add_mlp
from reverie.agents.ppo.networks import ActorCritic
from reverie.agents.ppo.reference import Epoch
from reverie.agents.ppo.targets import Targets
from reverie.core.errors import diverged
from reverie.core.observations import VECTOR, Observations
from reverie.kernels import mlp, ppo
from reverie.kernels.returns import linear_scan
from reverie.memory.rollout import Rollout, merge_steps
from reverie.nn.flat import FlatAdam


class FastPath:
    scan = staticmethod(linear_scan)

    def __init__(self, policy: ActorCritic, optimiser: FlatAdam, rollout: Rollout) -> None:
        self.rollout, self.config, self.optimiser = rollout, policy.config, optimiser
        self.adam = adam_arrays(optimiser)
        head, table = policy.actor_head, mlp.LayerTable()
        hidden = add_mlp(table, optimiser, policy.torso.mlp, mlp.NETWORK_INPUT)
        actor_layer = add_linear(table, optimiser, head.linear, hidden, "linear")
        if policy.critic_torso is not None:
            hidden = add_mlp(table, optimiser, policy.critic_torso.mlp, mlp.NETWORK_INPUT)
        self.critic_layer = add_linear(table, optimiser, policy.critic_head, hidden, "linear")
        log_std_start = ppo.STATE_DEPENDENT if head.state_dependent_std else optimiser.offset(head.log_std)

        steps, envs, features = rollout.observations[VECTOR].shape
        rows = max(min(self.config.batch_size, steps * envs), envs)
        self.network = network = ppo.Network(
            layers=table.array(),
            shape=np.array([actor_layer, self.critic_layer, log_std_start, *head.choices], np.int64),
            log_std_offset=head.log_std_offset,
            inputs=np.zeros((rows, features), np.float32),
            outputs=np.zeros(rows * table.width, np.float32),
            deltas=np.zeros(rows * table.width, np.float32),
        )
        normalizer = policy.normalizer
        self._normalisation = (normalizer.shift.numpy(), normalizer.scale.numpy(), normalizer.clip)
        self._actions = np.zeros_like(rollout.actions[0])
        self._act = functools.partial(
            ppo.act,
            self.adam.weights,
            network.layers,
            network.shape,
            network.log_std_offset,
            head.squashed.numpy(),
            *self._normalisation,
            network.inputs[:envs],
            network.outputs,
            rollout.observations[VECTOR],
            rollout.noise,
            rollout.actions,
            rollout.log_probs,
            rollout.values,
            self._actions,
        )

    def warm_up(self) -> None:
        """Calls each kernel on no rows at all."""
        nothing = np.zeros(0, np.float32)
        self._act(self.network.inputs[:0], 0)
        self.scan(np.zeros((0, 0)), np.zeros((0, 0)), np.zeros(0))
        self.load(Targets(nothing, nothing, nothing, 0.0, 0.0))
        self.train_epoch(Epoch(np.zeros(0, np.int64), np.zeros(0, bool), None, 0.0, 0.0, 0.0))

    def act(self, observations: Observations, t: int) -> np.ndarray:
        if not self._act(observations[VECTOR], t):
            raise diverged("the policy's output")
        return self._actions

    def _normalise(self, vectors: np.ndarray) -> np.ndarray:
        inputs = np.empty_like(vectors)
        mlp.normalise(vectors, *self._normalisation, inputs)
        return inputs

    def critic_outputs(self, observations: Observations) -> np.ndarray:
        inputs, network = self._normalise(observations[VECTOR]), self.network
        mlp.forward(self.adam.weights, network.layers, inputs, network.outputs)
        return mlp.block(network.outputs, network.layers, self.critic_layer, len(inputs))[:, 0]

    def load(self, targets: Targets) -> None:
        self.batch = ppo.Batch(
            inputs=self._normalise(merge_steps(self.rollout.observations[VECTOR])),
            actions=merge_steps(self.rollout.actions),
            log_probs=merge_steps(self.rollout.log_probs),
            values=targets.values,
            advantages=targets.advantages,
            targets=targets.targets,
        )

    def objective(self, clip_range: float) -> ppo.Objective:
        config = self.config
        per_minibatch = config.normalize_advantage and config.advantage_scope == "minibatch"
        return ppo.Objective(clip_range, config.clip_range_vf, config.vf_coef, config.ent_coef, per_minibatch)

    def train_epoch(self, epoch: Epoch) -> np.ndarray:
        stats = np.zeros((len(epoch.with_actor), ppo.GRADIENT_NORM + 1))
        if self.optimiser.ranks.size > 1:
            self._train_with_other_ranks(epoch, stats)
            return stats
        ppo.train_epoch(
            self.adam,
            self.network,
            self.batch,
            epoch.order,
            self.config.batch_size,
            self.objective(epoch.clip_range),
            epoch.with_actor,
            epoch.actor_rate,
            epoch.critic_rate,
            self.config.max_grad_norm,
            stats,
        )
        return stats

    def _train_with_other_ranks(self, epoch: Epoch, stats: np.ndarray) -> None:
        """The fused loop, opened up so that gradients can be averaged before each step."""
        adam, size, objective = self.adam, self.config.batch_size, self.objective(epoch.clip_range)
        rates = (epoch.actor_rate, epoch.critic_rate, self.config.max_grad_norm)
        for index, with_actor in enumerate(epoch.with_actor.tolist()):
            rows = epoch.order[index * size : (index + 1) * size]
            ppo.compute_gradients(
                adam.weights, adam.gradients, self.network, self.batch, rows, objective, with_actor, stats[index]
            )
            self.optimiser.ranks.average(self.optimiser.gradients)
            stats[index, ppo.GRADIENT_NORM] = ppo.clip_and_step(adam, with_actor, *rates)
