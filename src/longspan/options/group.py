"""The base class of every group of options, and how one option is declared."""

from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from longspan.utils.errors import Refused


def option(default: Any, description: str) -> Any:
    return Field(default, description=description)


class Group(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    @property
    def given(self) -> dict[str, Any]:
        """The options that were set, and did not just take their default."""
        return {name: getattr(self, name) for name in self.model_fields_set}

    def updated(self, **changes: Any) -> Self:
        """Return a copy with `changes`. They are validated like user input, since many come from a model's files."""
        values = self.given | changes
        try:
            return self.model_validate(values, by_name=True)
        except ValidationError as error:
            problem = error.errors()[0]
            name = str(problem["loc"][0])
            if name not in type(self).model_fields:
                raise
            raise Refused(
                f"--{name} would be {values[name]!r}, which is not valid. {problem['msg']}: set it yourself."
            ) from None
