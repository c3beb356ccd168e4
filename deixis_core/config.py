"""The base class of all configuration. Config modules never import torch, so recipes are validated quickly."""

from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError, ValidationInfo, field_validator


class Config(BaseModel):
    """An immutable pydantic model that rejects unknown keys, non-finite numbers and booleans given for numbers."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    @field_validator("*", mode="before")
    @classmethod
    def _reject_boolean_as_number(cls, value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, bool) and cls.model_fields[str(info.field_name)].annotation not in (bool, bool | None):
            raise ValueError("give a number or a name, not yes or no")
        return value


def describe_validation_error(error: ValidationError) -> str:
    """Return one line with the dotted key, the message and the value of the first validation failure."""
    failure = error.errors()[0]
    key = ".".join(str(part) for part in failure["loc"])
    message = failure["msg"].removeprefix("Value error, ")
    if isinstance(failure["input"], str | int | float | None) and failure["type"] != "json_invalid":
        message += f" (got {repr(failure['input'])[:60]})"
    return f"{key}: {message}" if key else message
