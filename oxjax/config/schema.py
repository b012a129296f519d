"""The settings of a run. With the sections beside it, this is the only home of names, types and defaults.

The settings of an export.

The settings of DiLoCo.
"""

import json
import re
from dataclasses import dataclass
from typing import Annotated, Literal, get_args

from oxjax.config.fields import (
    Count,
    Momentum,
    Natural,
    NonNegative,
    Positive,
    RepoId,
    Rule,
    Seed,
    Share,
    Text,
    field_types,
)
from oxjax.config.model import ModelConfig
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


DType = Literal["float32", "bfloat16", "float16"]
TokenizerFile = Literal[
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
]


def _is_json_object(text: str) -> bool:
    try:
        return json.dumps(json.loads(text), allow_nan=False).startswith("{")
    except (ValueError, RecursionError):
        return False


_CLASS_NAME = re.compile(r"(?!(None|True|False)$)[A-Z]\w{0,95}", re.ASCII)
ClassName = Annotated[str, Rule(_CLASS_NAME.fullmatch, "a class name, such as MyModelForCausalLM")]
License = Annotated[str, Rule(re.compile(r"[A-Za-z\d][\w.+-]*", re.ASCII).fullmatch, "an id, such as apache-2.0")]
Line = Annotated[str, Rule(lambda text: bool(text.strip()) and text.isprintable(), "one line of text")]
JsonObject = Annotated[str, Rule(_is_json_object, "a JSON object")]


@dataclass(frozen=True, kw_only=True)
class ExportConfig:
    """The folder that a run ends with, and that `pack` writes."""

    dtype: DType = "float32"  # Of the stored weights.
    max_shard_bytes: Count = 5_000_000_000  # Weights beyond this are split over several files.
    model_name: Line | None = None  # The title of the model card. None: the name of hub.repo, or of the run folder.
    license: License | None = None  # As the Hub names it, such as "apache-2.0". None: the card names no licence.
    arch_name: ClassName | None = None  # Of the PyTorch class, where no stock class fits. None: OxjaxForCausalLM.
    auto_map: bool = True  # Point AutoModelForCausalLM to the modelling files.
    write_modeling_files: bool = True  # The PyTorch source, where no stock class fits.
    write_tokenizer_files: bool = True  # The tokenizer.
    tokenizer_files: tuple[TokenizerFile, ...] = ()  # Just these, where the tokenizer has them. Empty: the first three.
    write_generation_config: bool = True  # generation_config.json, with the ids that end a text or are never drawn.
    write_readme: bool = True  # The model card, and its loss curve.
    write_training_meta: bool = True  # training_meta.json, with the recipe and the results.
    meta_extra: JsonObject = "{}"  # A JSON object of your own, kept in training_meta.json as "extra".


Precision = Literal["auto", DType]
Kernels = Literal["auto", "chunked", "pallas", "pallas_interpret"]
RESUMING = Literal["auto", "local", "remote", "never"]
DTYPES = get_args(DType)
LENGTHS = ("max_steps", "max_tokens", "epochs", "max_minutes")


@dataclass(frozen=True, kw_only=True)
class TokenizerConfig:
    """The fields from `vocab_size` on describe a tokenizer to train."""

    path: Text | None = None  # A file, a folder, a Hub id or a name such as "gpt2". None: train one on the text.
    create: bool = False  # If path is a folder that does not exist, train the tokenizer and save it there.
    chat_template: Text | None = None  # Jinja, or a .jinja file, to keep with the tokenizer. None: its own, if any.
    vocab_size: Annotated[int, Rule(lambda n: n >= 512, "at least 512")] = 8192  # Special tokens included.
    kind: Literal["sentencepiece", "byte_bpe"] = "sentencepiece"  # SentencePiece BPE, or byte-level BPE.
    special_tokens: tuple[Text, ...] = ("<|endoftext|>",)  # The first one ends each document.
    nfkc: bool = False  # Apply Unicode's NFKC normalisation first, so that not every text decodes to itself.
    sample_bytes: Count = 20_000_000  # The most text to learn from.

    def __post_init__(self) -> None:
        if not self.special_tokens or len(set(self.special_tokens)) < len(self.special_tokens):
            raise UserError(f"special_tokens={list(self.special_tokens)} must be one or more different names")


@dataclass(frozen=True, kw_only=True)
class DataConfig:
    paths: tuple[Text, ...] = ()  # Files, folders, globs, Hub ids, or "random". Empty: Python's standard library.
    weights: tuple[Positive, ...] = ()  # Each path's share of the rows. Empty: the paths are joined.
    split: tuple[Text, ...] = ()  # Of a Hugging Face data set, such as "train[:10%]": one for all paths, or for each.
    column: tuple[Text, ...] = ()  # Of records: one for all paths, or for each. Empty: text, content or input_ids.
    separator: Text | None = None  # Between a text file's documents: some text, or "blank-lines". None: a file is one.
    streaming: bool = False  # Read a Hugging Face data set as it arrives, and keep no copy of it.
    max_documents: Count | None = None  # Read only the first so many of each source.
    skip_broken: bool = False  # Count and skip the records that cannot be read.
    parse_special: bool = False  # Text that spells a special token becomes that token.
    clean: bool = False  # Trim each document's outer whitespace, and remove invalid characters.
    min_chars: Natural = 0  # Drop documents with fewer characters.
    min_tokens: Natural = 0  # Drop documents with fewer tokens, end-of-text included.
    deduplicate: bool = False  # Drop exact repeats of an earlier document of the same source.
    prepared: Text | None = None  # The folder for the token shards. None: the cache.
    val_paths: tuple[Text, ...] = ()  # Validate on these, and hold nothing out.
    val_split: Text | None = None  # Validate on this split of val_paths, or else of paths, and hold nothing out.
    val_tokens: Natural | None = None  # Held out from the end; 0 for no validation. None: val_fraction, to 10 million.
    val_fraction: Share = 0.05  # The share of the tokens that is held out.
    max_train_rows: Count | None = None  # Train on only the first so many rows of each source.
    shuffle_block_rows: Count = 1  # Runs of this many rows stay together in the shuffle.
    doc_masking: bool = True  # Keep apart the documents that share a row.
    prefetch: Natural = 2  # Batches prepared ahead.
    seed: Seed = 0  # Of the order of rows.

    def __post_init__(self) -> None:
        for name, counts in (("weights", {0}), ("split", {0, 1}), ("column", {0, 1})):
            if len(values := getattr(self, name)) not in {*counts, len(self.paths)}:
                raise UserError(f"{name}={list(values)} must have one value for each of the {len(self.paths)} paths")

    @property
    def holds_out(self) -> bool:
        """Whether validation reads the end of the training data, having no source of its own."""
        return not self.val_paths and not self.val_split


@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    seq_len: Count = 512  # Tokens in a row.
    batch_size: Count = 4  # A step reads batch_size × grad_accum sequences, over all devices.
    batch_per_device: bool = False  # batch_size is for each device, as in other trainers. The run records the total.
    grad_accum: Count = 1  # Multiplies batch_size. The run chooses its own split of the step into micro-batches.
    micro_batch_size: Count | None = None  # Sequences on each device at a time. None: derived from the hardware.
    max_steps: Count | None = None  # The run ends at the first of these four lengths. With none, after one epoch.
    max_tokens: Count | None = None  # Tokens to train on.
    epochs: Positive | None = None  # Passes over the training data.
    max_minutes: Positive | None = None  # On the clock, over all starts of the run. The decay is fitted into it.
    dtype: Precision = "auto"  # Of matrix products; weights stay float32. "auto": the fastest that the hardware has.
    remat: bool = False  # Recompute each block in the backward pass, to save memory.
    seed: Seed = 0  # Of the initial weights and the samples.


@dataclass(frozen=True, kw_only=True)
class OptimConfig:
    name: Literal["muon", "adamw"] = "muon"  # "muon": Muon on matrices and AdamW on the rest.
    grad_clip: Positive | None = 1.0  # The largest global norm of a step's gradient.
    muon_variant: Literal["muon", "moonlight", "muoneq_r"] = "muoneq_r"  # "muoneq_r" normalises each row first.
    muon_scale: Literal["spectral", "rms"] | None = None  # None: "rms" for Moonlight, otherwise "spectral".
    muon_lr: Positive | None = None  # None: 0.02 with the spectral scale, adamw_lr with the rms scale.
    muon_momentum: Momentum = 0.8  # The decay of the running sum of gradients. Long runs of large batches take 0.95.
    muon_nesterov: bool = True  # Look ahead along the momentum.
    muon_ns_steps: Count = 5  # Newton–Schulz iterations.
    muon_wd: NonNegative = 0.01  # Weight decay on Muon's matrices.
    skinny_to_adamw: bool = False  # Give AdamW the matrices with one side at least 8 times the other.
    adamw_lr: Positive | None = None  # AdamW's peak rate. None: 0.02 beside Muon's spectral scale, or else 0.003.
    adamw_betas: tuple[Momentum, Momentum] = (0.8, 0.95)  # The decays of the first and second moments.
    adamw_eps: Positive = 1e-8  # Added to the root of the second moment.
    adamw_wd: NonNegative = 0.0  # On embeddings, routers and any matrices that AdamW takes.
    decay_everything: bool = False  # adamw_wd also acts on norms, biases, convolutions and decay rates.

    @property
    def scale(self) -> str:
        return self.muon_scale or ("rms" if self.muon_variant == "moonlight" else "spectral")

    @property
    def muon_rate(self) -> float:
        return self.muon_lr or (0.02 if self.scale == "spectral" else self.adamw_rate)

    @property
    def adamw_rate(self) -> float:
        """Embeddings and vectors bear a higher rate than matrices do."""
        return self.adamw_lr or (0.02 if self.name == "muon" and self.scale == "spectral" else 0.003)


@dataclass(frozen=True, kw_only=True)
class ScheduleConfig:
    name: Literal["wsd", "constant"] = "wsd"  # Warm-up, stable, decay; or warm-up and then the peak rate throughout.
    warmup_steps: Natural = 10  # Over which the rate rises linearly to its peak.
    warmup_fraction: Share | None = None  # The warm-up as a share of all steps, in place of warmup_steps.
    stable_until: Share = 0.6  # The share of all steps at which the decay starts.
    decay_shape: Literal["1-sqrt", "linear", "cosine"] = "linear"  # How the rate falls from its peak.
    min_lr_ratio: Share = 0.0  # The final rate as a share of the peak.


@dataclass(frozen=True, kw_only=True)
class TSTConfig:
    """Token Superposition Training: the first part of the run reads and predicts bags of tokens."""

    bag_size: Count = 1  # 1 is ordinary training throughout.
    phase_fraction: Share = 0.3  # The share of all steps that train on bags.
    alog_shift_at_switch: bool = False  # Subtract ln(bag_size) from every A_log, to keep the decay for each token.
    reset_opt_at_switch: bool = False  # Zero the optimisers' moments.


@dataclass(frozen=True, kw_only=True)
class InitConfig:
    """Starts a new run from another run or model, which is left as it is."""

    path: Text | None = None  # A run folder, a model's folder or a Hub id. None: random weights.
    architecture: bool = False  # Take the `model` section and the tokenizer from it, as `--from` does.
    checkpoint: Text | None = None  # Of a run: "latest", "best", "final", "cpt" or a step. None: the latest.
    state: bool = False  # Also take over the optimiser, the step and the position in the data.


@dataclass(frozen=True, kw_only=True)
class CompileConfig:
    enabled: bool = True  # False runs each operation by itself, which is far slower but easy to debug.
    precompile: bool = True  # Compile the evaluation before the first step too, so that a failure shows at once.
    fallback_to_eager: bool = False  # If compiling fails, warn and go on without it.


@dataclass(frozen=True, kw_only=True)
class LossConfig:
    z_loss: NonNegative = 0.0  # The weight of logsumexp(logits)².
    balance: NonNegative = 0.01  # The weight of the MoE balance loss.
    chunk_tokens: Count | None = None  # Positions whose logits exist at once on a device. None: 2^25 logits' worth.


@dataclass(frozen=True, kw_only=True)
class MeshConfig:
    data: Count | None = None  # Copies of the model. None: as many as the other axes leave devices for.
    fsdp: Count = 1  # Splits the rows, and the weights and optimiser state too.
    tensor: Count = 1  # Splits heads, MLP channels and the vocabulary.
    expert: Count = 1  # Splits the experts of each MoE layer, and the rows.
    platform: Literal["auto", "cpu"] = "auto"  # "auto": an accelerator if there is one.
    devices: tuple[Natural, ...] = ()  # The indices of the devices to use. Empty: all.


@dataclass(frozen=True, kw_only=True)
class EvalConfig:
    every: Natural = 250  # Steps between validations. 0: only at the end.
    max_tokens: Count | None = 262_144  # Rows are spread evenly over the held-out split. None: all of it.


@dataclass(frozen=True, kw_only=True)
class SampleConfig:
    every: Natural = 250  # Steps between samples. 0: only at the end.
    prompt: Text = "The"  # The text that each sample continues.
    max_tokens: Natural = 64  # 0: no samples.
    temperature: NonNegative = 0.7  # 0 is greedy.
    top_k: Natural = 40  # Draw from this many of the likeliest tokens. 0: from all.


@dataclass(frozen=True, kw_only=True)
class CheckpointConfig:
    every: Natural = 250  # Steps between saves, besides each new best and the end. 0: only those.
    every_minutes: Positive | None = 30.0  # The longest time between saves. None: they go by steps alone.
    keep: Natural = 2  # The latest that are kept, besides the best and the final one. 0: all.
    cpt: bool = False  # Also keep the one at the start of the decay, from which pretraining can be continued.


@dataclass(frozen=True, kw_only=True)
class HubConfig:
    """A Hugging Face repository for the model and its latest checkpoint. The token comes from `HF_TOKEN`."""

    repo: RepoId | None = None  # As owner/name.
    push: bool = False  # Upload to it during the run, and at its end.
    private: bool = True  # Of a repository that the run creates.
    model_every: Natural = 1000  # Steps between uploads of the exported model. 0: only at the end.
    checkpoint_every: Natural = 1000  # Steps between uploads of a full checkpoint. 0: only when the run stops or ends.
    resume: bool = True  # Let `--resume auto` take its checkpoint, if that is further on than the local one.


@dataclass(frozen=True, kw_only=True)
class BenchConfig:
    batch_sizes: tuple[Count, ...] = ()  # Micro-batches to measure, over all devices. Empty: the one a run would use.
    iters: Count = 8  # Timed steps.
    warmup: Natural = 2  # Untimed steps before them.
    profile: bool = False  # Also write a profiler trace of one step, to profile/ in the run folder.


@dataclass(frozen=True, kw_only=True)
class LogConfig:
    every: Count = 1  # Metrics are recorded at steps 1, 1 + every, ..., and the last.
    tensorboard: bool = False  # Also write the records to tensorboard/ in the run folder. Needs the extra of that name.
    wandb_project: Text | None = None  # Also send them to this project of Weights & Biases. Needs the extra `wandb`.


@dataclass(frozen=True, kw_only=True)
class Config:
    workdir: Text | None = None  # The run folder. None: runs/<name of the config>.
    kernels: Kernels = "auto"  # Of every operation. "auto": on a GPU, the fastest that passes its trial.
    model: ModelConfig = ModelConfig()
    tokenizer: TokenizerConfig = TokenizerConfig()
    data: DataConfig = DataConfig()
    train: TrainConfig = TrainConfig()
    optim: OptimConfig = OptimConfig()
    schedule: ScheduleConfig = ScheduleConfig()
    tst: TSTConfig = TSTConfig()
    init: InitConfig = InitConfig()
    compile: CompileConfig = CompileConfig()
    loss: LossConfig = LossConfig()
    mesh: MeshConfig = MeshConfig()
    eval: EvalConfig = EvalConfig()
    sample: SampleConfig = SampleConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    export: ExportConfig = ExportConfig()
    hub: HubConfig = HubConfig()
    diloco: DiLoCoConfig = DiLoCoConfig()
    bench: BenchConfig = BenchConfig()
    log: LogConfig = LogConfig()

    def __post_init__(self) -> None:
        if self.hub.push and not self.hub.repo and not self.diloco.on_hub:
            raise UserError("hub.push needs hub.repo, the repository to upload to: give --repo OWNER/NAME")
        if self.diloco.on_hub and self.diloco.support_repo_id == self.hub.repo:
            raise UserError("diloco.support_repo_id must differ from hub.repo, since its history gets squashed")
        if self.diloco.enabled and self.train.max_minutes:
            raise UserError("train.max_minutes cannot end DiLoCo's workers at one step: give them another length")

    @property
    def checkpoint_repo(self) -> str | None:
        """Where checkpoints go and come from. DiLoCo's workers resume from their shared store instead."""
        return None if self.diloco.enabled else self.hub.repo


FIELDS = dict(field_types(Config))
