"""The settings of a run. With `model.py`, this is the only home of names, types and defaults."""

from dataclasses import dataclass
from typing import Annotated, Literal

from oxjax.config.model import ModelConfig
from oxjax.config.values import Count, Momentum, Natural, NonNegative, Positive, Rule, Seed, Share, Text
from oxjax.errors import UserError

Precision = Literal["auto", "float32", "bfloat16", "float16"]
Kernels = Literal["auto", "chunked", "pallas", "pallas_interpret"]
LENGTHS = ("max_steps", "max_tokens", "epochs")


@dataclass(frozen=True, kw_only=True)
class TokenizerConfig:
    path: Text | None = None  # A SentencePiece model, or a folder that holds one. None: train one on the text.
    vocab_size: Annotated[int, Rule(lambda n: n >= 512, "at least 512")] = 8192  # Of the tokenizer to train.


@dataclass(frozen=True, kw_only=True)
class DataConfig:
    paths: tuple[Text, ...] = ()  # Text files, token files and folders. Empty: Python's standard library.
    val_tokens: Natural | None = None  # Held out from the end; 0 for no validation. None: 5%, up to 10 million.
    doc_masking: bool = True  # Keep apart the documents that share a row.
    prefetch: Natural = 2  # Batches prepared ahead.
    seed: Seed = 0  # Of the order of rows.


@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    seq_len: Count = 512
    batch_size: Count = 4  # Rows in a micro-batch, over all devices.
    grad_accum: Count = 1  # Micro-batches in a step.
    max_steps: Count | None = None  # The run ends at the first of these three lengths. With none, after one epoch.
    max_tokens: Count | None = None
    epochs: Positive | None = None
    dtype: Precision = "auto"  # Of matrix products; weights stay float32. "auto": the fastest that the hardware has.
    remat: bool = False  # Recompute each block in the backward pass, to save memory.
    seed: Seed = 0  # Of the initial weights and the samples.


@dataclass(frozen=True, kw_only=True)
class OptimConfig:
    name: Literal["muon", "adamw"] = "muon"  # "muon": Muon on matrices and AdamW on the rest.
    grad_clip: Positive | None = 1.0  # The largest global norm of a step's gradient.
    muon_variant: Literal["muon", "moonlight", "muoneq_r"] = "muon"
    muon_scale: Literal["spectral", "rms"] | None = None  # None: "rms" for Moonlight, otherwise "spectral".
    muon_lr: Positive | None = None  # None: 0.02 with the spectral scale, adamw_lr with the rms scale.
    muon_momentum: Momentum = 0.95
    muon_nesterov: bool = True
    muon_ns_steps: Count = 5
    muon_wd: NonNegative = 0.01
    adamw_lr: Positive = 0.003
    adamw_betas: tuple[Momentum, Momentum] = (0.9, 0.95)
    adamw_eps: Positive = 1e-8
    adamw_wd: NonNegative = 0.0  # On embeddings, routers and any matrices that AdamW takes.

    @property
    def scale(self) -> str:
        return self.muon_scale or ("rms" if self.muon_variant == "moonlight" else "spectral")

    @property
    def muon_rate(self) -> float:
        return self.muon_lr or (0.02 if self.scale == "spectral" else self.adamw_lr)


@dataclass(frozen=True, kw_only=True)
class ScheduleConfig:
    name: Literal["wsd", "constant"] = "wsd"  # Warm-up, stable, decay; or warm-up and then the peak rate throughout.
    warmup_steps: Natural = 10
    stable_until: Share = 0.8  # The share of all steps at which the decay starts.
    decay_shape: Literal["1-sqrt", "linear", "cosine"] = "1-sqrt"
    min_lr_ratio: Share = 0.0  # The final rate as a share of the peak.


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


@dataclass(frozen=True, kw_only=True)
class EvalConfig:
    every: Natural = 250  # Steps between validations. 0: only at the end.
    max_tokens: Count | None = 262_144  # Rows are spread evenly over the held-out split. None: all of it.


@dataclass(frozen=True, kw_only=True)
class SampleConfig:
    every: Natural = 250  # Steps between samples. 0: only at the end.
    prompt: Text = "The"
    max_tokens: Natural = 64  # 0: no samples.
    temperature: NonNegative = 0.7
    top_k: Natural = 40


@dataclass(frozen=True, kw_only=True)
class CheckpointConfig:
    every: Natural = 250  # Steps between saves, besides each new best and the end. 0: only those.
    keep: Count = 2  # The latest that are kept, besides the best.


@dataclass(frozen=True, kw_only=True)
class LogConfig:
    every: Count = 1  # Metrics are recorded at steps 1, 1 + every, ..., and the last.


@dataclass(frozen=True, kw_only=True)
class Config:
    workdir: Text | None = None  # The run folder. None: runs/<name of the config>.
    kernels: Kernels = "auto"
    model: ModelConfig = ModelConfig()
    tokenizer: TokenizerConfig = TokenizerConfig()
    data: DataConfig = DataConfig()
    train: TrainConfig = TrainConfig()
    optim: OptimConfig = OptimConfig()
    schedule: ScheduleConfig = ScheduleConfig()
    loss: LossConfig = LossConfig()
    mesh: MeshConfig = MeshConfig()
    eval: EvalConfig = EvalConfig()
    sample: SampleConfig = SampleConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    log: LogConfig = LogConfig()

    def __post_init__(self) -> None:
        if self.kernels == "pallas_interpret" and self.train.remat:
            raise UserError("train.remat=true cannot run under kernels=pallas_interpret: turn one of them off")
