"""The settings of DiLoCo."""

from dataclasses import dataclass
from typing import Annotated, Literal, get_args

from oxjax.config.values import Count, Momentum, Natural, NonNegative, Positive, RepoId, Rule, Text
from oxjax.errors import UserError

DeltaType = Literal["float32", "bfloat16", "float16"]
DELTA_DTYPES = get_args(DeltaType)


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
    delta_dtype: DeltaType = "bfloat16"  # In which a worker sends its delta.
    min_workers: Count = 1  # The fewest deltas with which a round may close.
    quorum_grace_s: NonNegative = 600.0  # Seconds to wait for the other workers, once min_workers have sent a delta.
    poll_s: Positive = 20.0  # Seconds between looks at the store.
    outlier_factor: Annotated[float, Rule(lambda x: x >= 1, "at least 1")] = 3.0  # The largest norm, in medians.
    transport: Literal["local", "hub"] = "local"  # The store: local_dir, or support_repo_id.
    local_dir: Text | None = None  # A folder that every worker can reach.
    support_repo_id: RepoId | None = None  # A Hub repository for the working files.
    reset_support: bool = False  # The leader clears the store and starts at round 0, unless it is resuming.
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

    def __post_init__(self) -> None:
        if not self.enabled:
            return
        if self.worker_id >= self.n_workers:
            raise UserError(
                f"worker_id={self.worker_id} must be below diloco.n_workers={self.n_workers}: ids start at 0"
            )
        if self.min_workers > self.n_workers:
            raise UserError(f"min_workers={self.min_workers} must be at most diloco.n_workers={self.n_workers}")
        if self.lease_beat_s >= self.lease_ttl_s:
            raise UserError(f"lease_beat_s={self.lease_beat_s:g} must be below diloco.lease_ttl_s={self.lease_ttl_s:g}")
        if self.force_leader and not self.is_leader:
            raise UserError("force_leader=True needs diloco.is_leader=True")
        if self.n_workers == 1 and not self.is_leader:
            raise UserError("is_leader=False leaves the only worker without a leader: set it to true")
        if self.transport == "local" and not self.local_dir:
            raise UserError("local_dir is not set: name a folder that all workers reach, or set diloco.transport=hub")
        if self.transport == "hub" and not self.support_repo_id:
            raise UserError("support_repo_id is not set: name a Hub repository for the working files, as owner/name")

    @property
    def on_hub(self) -> bool:
        return self.enabled and self.transport == "hub"

    @property
    def workers(self) -> int:
        return self.n_workers if self.enabled else 1

    @property
    def share(self) -> tuple[int, int]:
        """Of the data: this worker's index, and how many there are."""
        return self.worker_id if self.enabled else 0, self.workers
