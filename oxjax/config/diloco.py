"""The settings of DiLoCo."""

from dataclasses import dataclass
from typing import Annotated, Literal

from oxjax.config.values import Count, Momentum, Natural, NonNegative, Positive, RepoId, Rule, Text


@dataclass(frozen=True, kw_only=True)
class DiLoCoConfig:
    """Workers that train apart, and share only a folder or a Hub repository."""

    enabled: bool = False  # This run is one worker of several.
    n_workers: Count = 2  # The workers that are expected.
    worker_id: Natural = 0  # This one's index, which picks its share of the data.
    is_leader: bool = True  # This worker may take the leader's lease.
    inner_steps: Count = 500  # Steps in a round.
    outer_lr: Positive = 0.7  # The rate of the outer step.
    outer_momentum: Momentum = 0.9  # The decay of the running sum of deltas.
    outer_nesterov: bool = True  # Look ahead along the outer momentum.
    delta_dtype: Literal["float32", "bfloat16", "float16"] = "bfloat16"  # In which a worker sends its delta.
    min_workers: Count = 1  # The fewest deltas with which a round may close.
    quorum_grace_s: NonNegative = 600.0  # Seconds to wait for the other workers, once min_workers have sent a delta.
    poll_s: Positive = 20.0  # Seconds between looks at the store.
    outlier_factor: Annotated[float, Rule(lambda x: x >= 1, "at least 1")] = 3.0  # The largest norm, in medians.
    transport: Literal["local", "hub"] = "local"  # The store: local_dir, or support_repo_id.
    local_dir: Text | None = None  # A folder that every worker can reach.
    support_repo_id: RepoId | None = None  # A Hub repository for the working files.
    reset_support: bool = False  # The leader clears the store and starts at round 0.
    force_leader: bool = False  # Take the lease even if it is live.
    lease_ttl_s: Positive = 900.0  # Seconds without a renewal after which the lease may be taken over.
    lease_beat_s: Positive = 300.0  # Seconds between renewals.
    keep_rounds: Count = 2  # The recent rounds whose weights and deltas stay in the store.
    outer_state_rounds: Count = 1  # Rounds between stored copies of the outer momentum.
    opt_snapshot_rounds: Natural = 4  # Rounds between stored copies of a worker's optimiser and data position. 0: none.
    ramp_steps: Natural = 50  # Over which the rates rise, after joining without a current optimiser state.
    og_push_rounds: Natural = 1  # Rounds between the leader's uploads of the model to hub.repo. 0: only at the end.
    sample_every_rounds: Natural = 5  # Rounds between the leader's samples. 0: only at the end.
    squash_every_rounds: Natural = 25  # Rounds between collapses of the repository's history. 0: never.
