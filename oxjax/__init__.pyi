# The public names. Type checkers read this file, and so does __init__.py. Write each as `name as name`.
from .config.schema import Config as Config
from .config_loader import default_config as default_config
from .config_loader import load_config as load_config
from .errors import UserError as UserError
from .evaluation.perplexity import Evaluation as Evaluation
from .evaluation.perplexity import evaluate as evaluate
from .evaluation.tasks import evaluate_tasks as evaluate_tasks
from .formats.export import export as export
from .formats.load import load_model as load_model
from .inference.generate import generate as generate
from .inference.generate import stream as stream
from .model.trained import TrainedModel as TrainedModel
from .storage.metrics import load_metrics as load_metrics
from .trainer import TrainResult as TrainResult
from .trainer import train as train
from .version import __version__ as __version__
