"""The policy's settings. Validation, the JSON Schema and the reference tables in the docs derive from these models."""

import re
from typing import Annotated, Any, ClassVar, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    WithJsonSchema,
    model_validator,
)

from growable import limits
from growable.formatting import Interval, parse_interval, parse_size
from growable.model.architecture import DEFAULT_FAN_IN, INPUT, READOUT, CellType, Layer, Wiring

Auto = Literal["auto"]
AUTO: Auto = "auto"
AUTO_LAYERS_TEMPLATE = """\
layers: auto   # the run designs itself; `growable pin` writes its design here
autopilot: {max_parameters: 50M}
"""


def _wrap_string_in_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


def check_layer_name(name: str) -> str:
    if name in (INPUT, READOUT) or not re.fullmatch(r"\w[\w-]{0,63}", name):
        raise ValueError(f'is not a name for a layer. Use letters, digits, _ and -, but not "{INPUT}" or "{READOUT}"')
    return name


def is_encoding(name: str) -> bool:
    try:
        return bool("a".encode(name))
    except LookupError, UnicodeError:
        return False


def _validate_encoding(name: str) -> str:
    if not is_encoding(name):
        raise ValueError("is not a text encoding that Python knows")
    return name


def _validate_device(name: str) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:\d{1,3})?", name):
        raise ValueError("should be auto, cpu, cuda or cuda:N")
    return name


_STRING_OR_LIST_SCHEMA = {"anyOf": [{"type": "string"}, {"type": "array", "items": {"type": "string"}, "minItems": 1}]}
NonEmptyString = Annotated[str, Field(min_length=1, max_length=4096, pattern=r"^[^\x00]*$")]
StringList = Annotated[
    list[NonEmptyString],
    Field(min_length=1),
    BeforeValidator(_wrap_string_in_list),
    WithJsonSchema(_STRING_OR_LIST_SCHEMA),
]
IntervalSetting = Annotated[Interval, PlainValidator(parse_interval), WithJsonSchema({"type": "string"})]
SizeSetting = Annotated[int, BeforeValidator(parse_size), WithJsonSchema({"type": ["string", "number"]})]
PositiveFloat = Annotated[float, Field(gt=0)]
NonNegativeInt = Annotated[int, Field(ge=0)]


class PolicySection(BaseModel):
    model_config = ConfigDict(
        extra="forbid", strict=True, frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )

    @model_validator(mode="before")
    @classmethod
    def _allow_empty_section(cls, value: Any) -> Any:
        """Treat a section whose lines are all commented out as an empty mapping."""
        return {} if value is None else value


class DataSettings(PolicySection):
    train: StringList
    """A file, directory or glob, or a list of them. Relative paths start at the policy's directory."""
    validation: NonEmptyString = AUTO
    """A file, or `auto` to hold out part of the training data. Losses before and after a change are not comparable."""
    encoding: Annotated[NonEmptyString, AfterValidator(_validate_encoding)] = "utf-8"
    """The text encoding of the training and validation files."""


class LayerSettings(PolicySection):
    width: Annotated[int, Field(ge=1, le=limits.MAX_WIDTH)]
    """The number of nodes (hidden units) in the layer."""
    cell: CellType = "lstm"
    """The cell type: `lstm`, `gru` or `tanh`."""
    every: Annotated[int, Field(ge=1, le=limits.MAX_PERIOD)] = 1
    """The update period: the layer updates its state once in this many timesteps."""
    super: bool = False
    """Adds skip connections from the input and all earlier layers, and to all later layers."""
    wiring: Wiring = "dense"
    """The connectivity pattern: each node reads all nodes, nearby nodes, or mostly nearby nodes."""
    fan_in: Annotated[int, Field(ge=1, le=limits.MAX_WIDTH)] = DEFAULT_FAN_IN
    """With sparse wiring, the number of inputs that a node has from each source and from its own layer."""
    reads: StringList | None = None
    """The layer's sources: `input` or earlier layers. By default, the previous layer and any existing sources."""

    def to_layer(self, name: str) -> Layer:
        return Layer(name, **self.model_dump(exclude={"reads"}), reads=tuple(self.reads or ()))


class ClipSettings(PolicySection):
    norm: PositiveFloat | None = None
    """The maximum global L2 norm of the gradient."""
    value: PositiveFloat | None = None
    """The maximum absolute value of each gradient element."""


class TrainingSettings(PolicySection):
    optimizer: Literal["muon", "adamw", "adagrad"] = "muon"
    """`muon` uses AdamW for the embedding, the readout and the biases."""
    learning_rate: Annotated[float, Field(ge=0, le=1e30)] | Auto = AUTO
    """The initial rate of the decay schedule. A value that is set during a run is held constant."""
    batch: Annotated[int, Field(ge=1, le=limits.MAX_BATCH_SIZE)] | Auto = AUTO
    """The batch size, in sequences."""
    window: Annotated[int, Field(ge=1, le=limits.MAX_WINDOW)] | Auto = AUTO
    """The sequence length for truncated backpropagation through time, in timesteps."""
    dropout: Annotated[float, Field(ge=0, lt=1)] | Auto = AUTO
    """The dropout probability of each layer's outputs. `auto` also reacts to overfitting."""
    weight_decay: Annotated[float, Field(ge=0, le=10)] | Auto = AUTO
    """The decoupled weight decay coefficient, which is multiplied by the learning rate."""
    clip: ClipSettings = ClipSettings(norm=1.0)
    """Gradient clipping, by `norm` or by `value`."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """The random seed for weight initialization, dropout and shuffling."""
    device: Annotated[str, AfterValidator(_validate_device)] = AUTO
    """`cpu`, `cuda` or `cuda:N`. `auto` selects a GPU if one is available."""
    precision: Literal["auto", "bf16", "fp32"] = AUTO
    """The precision of matrix products; weights stay in fp32. `auto` selects bf16 if the hardware supports it."""


class CullSettings(PolicySection):
    every: IntervalSetting = Interval(500, "steps")
    """The interval, in steps or in training time."""
    fraction: Annotated[float, Field(ge=0, lt=1)] = 0.02
    """The fraction of each layer's nodes that is replaced with new nodes."""


class AutopilotSettings(PolicySection):
    max_parameters: SizeSetting = 50_000_000
    """The maximum parameter count."""
    max_layers: Annotated[int, Field(ge=1, le=limits.MAX_LAYERS)] = 6
    """The maximum number of layers."""


class RetentionSettings(PolicySection):
    last: NonNegativeInt = 10
    """Keeps this many of the newest snapshots, and as many of the newest undo snapshots."""
    hourly: NonNegativeInt = 24
    """Keeps the last snapshot of each hour, for this many hours that have one."""
    daily: NonNegativeInt = 30
    """Keeps the last snapshot of each day, for this many days that have one."""


class SnapshotSettings(PolicySection):
    every: IntervalSetting = Interval(300, "seconds")
    """The interval, in steps or in training time."""
    keep: RetentionSettings = RetentionSettings()
    """Snapshots to keep besides the latest, best, tagged and last day's undo snapshots. Not changed by a rollback."""
    max_size: SizeSetting | None = None
    """The size limit of the history, such as `10GB`. Trials are deleted first, then the oldest; undo snapshots last."""


LayerName = Annotated[str, BeforeValidator(str), AfterValidator(check_layer_name)]
LayerSettingsByName = Annotated[dict[LayerName, LayerSettings], Field(min_length=1, max_length=limits.MAX_LAYERS)]


class Policy(PolicySection):
    """A growable policy: the network's architecture and its training settings."""

    task: ClassVar[str]  # each task has a subclass, which adds its own data settings

    data: DataSettings
    layers: LayerSettingsByName | Auto = AUTO
    """The layers by name, from input to output, or `auto` to let the autopilot choose the architecture."""
    readout: StringList | None = None
    """The layers that feed the output layer. By default, the last layer and any existing sources."""
    training: TrainingSettings = TrainingSettings()
    """Hyperparameters. Each can be changed during training."""
    cull: CullSettings | None = None
    """Periodically replaces the least useful nodes. Off by default."""
    autopilot: AutopilotSettings = AutopilotSettings()
    """Limits for `layers: auto`."""
    snapshots: SnapshotSettings = SnapshotSettings()
    """When snapshots are taken, and which are kept."""
    tensorboard: bool = True
    """Writes TensorBoard event files, if the `tensorboard` extra is installed."""

    @property
    def data_settings(self) -> object:
        """The settings that determine the dataset. When they change, the data is reloaded."""
        return self.data

    @property
    def declared_layers(self) -> list[Layer] | None:
        """None with `layers: auto`."""
        if isinstance(self.layers, str):
            return None
        return [settings.to_layer(name) for name, settings in self.layers.items()]
