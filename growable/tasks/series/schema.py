"""The policy schema of the forecasting task."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, WithJsonSchema, model_validator

from growable import limits
from growable.policy.schema import AUTO, Auto, DataSettings, NonEmptyString, Policy


def _normalize_column_names(value: object) -> object:
    """Wrap a single name in a list, and convert numbers to strings: YAML parses a column named 2020 as a number."""
    if value is None:
        return []
    names = value if isinstance(value, list) else [value]
    return [str(name) if isinstance(name, int | float) else name for name in names]


_COLUMN_NAME_SCHEMA = {"type": ["string", "number"]}
ColumnNames = Annotated[
    list[NonEmptyString],
    BeforeValidator(_normalize_column_names),
    WithJsonSchema({"anyOf": [_COLUMN_NAME_SCHEMA, {"type": "array", "items": _COLUMN_NAME_SCHEMA}]}),
]


class SeriesData(DataSettings):
    mode: Literal["series"] = "series"
    """If omitted, a new run selects `series` for a table file."""
    time: ColumnNames = Field([])
    """The time column, or several such as `[year, month, day, hour]`. If omitted, it is inferred."""
    time_format: NonEmptyString | None = None
    """A `strptime` format such as `"%d/%m/%Y"`. Required only if the format is ambiguous or not recognized."""
    predict: ColumnNames = Field([])
    """The target columns. If omitted, every numeric column that has no other role."""
    inputs: ColumnNames = Field([])
    """Past covariates: numeric or categorical columns whose past values are inputs."""
    known: ColumnNames = Field([])
    """Known-future covariates. To forecast, the table needs their values up to the horizon."""
    group: NonEmptyString | None = None
    """The column that identifies each series, if the table holds several."""
    horizon: Annotated[int, Field(ge=1, le=limits.MAX_HORIZON)] | Auto = AUTO
    """The number of steps to forecast. `auto` is one season, limited to 4 to 48 steps, or 10 without a season."""
    season: Annotated[int, Field(ge=1, le=limits.MAX_SEASON)] | Auto = AUTO
    """The seasonal period in steps. `auto` derives it from the frequency, or else estimates it from the data."""

    @model_validator(mode="after")
    def _check_column_roles(self) -> Self:
        exclusive_columns = [*self.time, *filter(None, [self.group]), *self.known]
        for column in exclusive_columns:
            if exclusive_columns.count(column) > 1 or column in (*self.predict, *self.inputs):
                raise ValueError(f'gives the column "{column}" two incompatible roles')
        return self


class SeriesPolicy(Policy):
    """A growable policy for forecasting a table: the architecture, and how to train it."""

    task: ClassVar[str] = "series"

    data: SeriesData
    """The table to forecast."""

    @property
    def data_settings(self) -> object:
        return self.data, self.training.window


POLICY = SeriesPolicy
