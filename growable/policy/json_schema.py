"""The policy's JSON Schema and its reference table, both generated from the pydantic models."""

from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema

from growable.formatting import Interval
from growable.policy.parser import get_section_model


class _PolicySchemaGenerator(GenerateJsonSchema):
    def encode_default(self, dft: Any) -> Any:
        return super().encode_default(_serialize_default(dft))


def _serialize_default(value: Any) -> Any:
    """Convert a default value to the form in which it is written in a policy."""
    if isinstance(value, BaseModel):
        return {name: _serialize_default(field_value) for name, field_value in value if field_value is not None}
    return str(value) if isinstance(value, Interval) else value


def build_json_schema(model: type[BaseModel]) -> dict[str, Any]:
    return {
        "$schema": _PolicySchemaGenerator.schema_dialect,
        **model.model_json_schema(schema_generator=_PolicySchemaGenerator),
    }


def format_reference_table(model: type[BaseModel]) -> str:
    return "\n".join(
        ["| Setting | Default | Meaning |", "| --- | --- | --- |", *_format_reference_rows(model, "", None)]
    )


def _format_reference_rows(model: type[BaseModel], prefix: str, defaults: object) -> Iterator[str]:
    for name, field in model.model_fields.items():
        default = getattr(defaults, name, field.default)
        if field.is_required():
            default_cell = "required"
        elif default in (None, []) or isinstance(default, BaseModel):
            default_cell = ""
        else:
            default_cell = f"`{str(default).lower()}`"
        yield f"| `{prefix}{name}` | {default_cell} | {field.description} |"
        if section := get_section_model(field.annotation):
            section_prefix = f"{prefix}layers.NAME." if name == "layers" else f"{prefix}{name}."
            yield from _format_reference_rows(section, section_prefix, default)
