"""The settings of a run. With `model.py`, this is the only home of names, types and defaults."""

from dataclasses import dataclass
from typing import Annotated, Literal

from oxjax.config.model import ModelConfig
from oxjax.config.values import Count, Momentum, Natural, NonNegative, Positive, Rule, Seed, Share, Text, field_types

Precision = Literal["auto", "float32", "bfloat16", "float16"]
Kernels = Literal["auto", "chunked", "pallas", "pallas_interpret"]
LENGTHS = ("max_steps", "max_tokens", "epochs")


@dataclass(frozen=True, kw_only=True)
class TokenizerConfig:
    path: Text | None = None  # A SentencePiece model, or a folder that holds one. None: train one on the text.
    vocab_size: Annotated[int, Rule(lambda n: n >= 512, "at least 512")] = 8192  # Of the tokenizer to train.


@dataclass(frozen=True, kw_only=True)
class DataConfig:
    paths: tuple[Text, ...] = ()  # Text files, token files and folders, or "random". Empty: Python's standard library.
    val_tokens: Natural | None = None  # Held out from the end; 0 for no validation. None: val_fraction, to 10 million.
    val_fraction: Share = 0.05  # The share of the tokens that is held out.
    doc_masking: bool = True  # Keep apart the documents that share a row.
    prefetch: Natural = 2  # Batches prepared ahead.
    seed: Seed = 0  # Of the order of rows.


@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    seq_len: Count = 512  # Tokens in a row.
    batch_size: Count = 4  # Rows in a micro-batch, over all devices.
    batch_per_device: bool = False  # batch_size is for each device, as in other trainers. The run records the total.
    grad_accum: Count = 1  # Micro-batches in a step.
    max_steps: Count | None = None  # The run ends at the first of these three lengths. With none, after one epoch.
    max_tokens: Count | None = None  # Tokens to train on.
    epochs: Positive | None = None  # Passes over the training data.
    dtype: Precision = "auto"  # Of matrix products; weights stay float32. "auto": the fastest that the hardware has.
    remat: bool = False  # Recompute each block in the backward pass, to save memory.
    seed: Seed = 0  # Of the initial weights and the samples.


@dataclass(frozen=True, kw_only=True)
class OptimConfig:
    name: Literal["muon", "adamw"] = "muon"  # "muon": Muon on matrices and AdamW on the rest.
    grad_clip: Positive | None = 1.0  # The largest global norm of a step's gradient.
    muon_variant: Literal["muon", "moonlight", "muoneq_r"] = "muon"  # "muoneq_r" normalises each row first.
    muon_scale: Literal["spectral", "rms"] | None = None  # None: "rms" for Moonlight, otherwise "spectral".
    muon_lr: Positive | None = None  # None: 0.02 with the spectral scale, adamw_lr with the rms scale.
    muon_momentum: Momentum = 0.95  # The decay of the running sum of gradients.
    muon_nesterov: bool = True  # Look ahead along the momentum.
    muon_ns_steps: Count = 5  # Newton–Schulz iterations.
    muon_wd: NonNegative = 0.01  # Weight decay on Muon's matrices.
    skinny_to_adamw: bool = False  # Give AdamW the matrices with one side at least 8 times the other.
    adamw_lr: Positive = 0.003  # AdamW's peak rate.
    adamw_betas: tuple[Momentum, Momentum] = (0.9, 0.95)  # The decays of the first and second moments.
    adamw_eps: Positive = 1e-8  # Added to the root of the second moment.
    adamw_wd: NonNegative = 0.0  # On embeddings, routers and any matrices that AdamW takes.
    decay_everything: bool = False  # adamw_wd also acts on norms, biases, convolutions and decay rates.

    @property
    def scale(self) -> str:
        return self.muon_scale or ("rms" if self.muon_variant == "moonlight" else "spectral")

    @property
    def muon_rate(self) -> float:
        return self.muon_lr or (0.02 if self.scale == "spectral" else self.adamw_lr)


@dataclass(frozen=True, kw_only=True)
class ScheduleConfig:
    name: Literal["wsd", "constant"] = "wsd"  # Warm-up, stable, decay; or warm-up and then the peak rate throughout.
    warmup_steps: Natural = 10  # Over which the rate rises linearly to its peak.
    warmup_fraction: Share | None = None  # The warm-up as a share of all steps, in place of warmup_steps.
    stable_until: Share = 0.8  # The share of all steps at which the decay starts.
    decay_shape: Literal["1-sqrt", "linear", "cosine"] = "1-sqrt"  # How the rate falls from its peak.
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
    """Starts a new run from another, which is left as it is."""

    path: Text | None = None  # A run folder or an export. None: random weights.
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
    keep: Natural = 2  # The latest that are kept, besides the best and the final one. 0: all.
    cpt: bool = False  # Also keep the one at the start of the decay, from which pretraining can be continued.


@dataclass(frozen=True, kw_only=True)
class ExportConfig:
    dtype: Literal["float32", "bfloat16", "float16"] = "float32"  # Of the weights in export/.


@dataclass(frozen=True, kw_only=True)
class BenchConfig:
    batch_sizes: tuple[Count, ...] = ()  # Each is measured in turn, as train.batch_size. Empty: just that.
    iters: Count = 8  # Timed steps.
    warmup: Natural = 2  # Untimed steps before them.
    profile: bool = False  # Also write a profiler trace of one step, to profile/ in the run folder.


@dataclass(frozen=True, kw_only=True)
class LogConfig:
    every: Count = 1  # Metrics are recorded at steps 1, 1 + every, ..., and the last.


@dataclass(frozen=True, kw_only=True)
class Config:
    workdir: Text | None = None  # The run folder. None: runs/<name of the config>.
    kernels: Kernels = "auto"  # Of attention and the scans. "auto": Pallas where it can run, otherwise chunked.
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
    bench: BenchConfig = BenchConfig()
    log: LogConfig = LogConfig()


FIELDS = dict(field_types(Config))
