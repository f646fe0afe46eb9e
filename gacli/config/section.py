"""What every part of the schema is made from."""

from typing import Annotated, Any

import hydra.errors
import hydra.utils
from pydantic import BaseModel, ConfigDict, Field

from gacli.errors import UserError

Count = Annotated[int, Field(ge=1)]
Rate = Annotated[float, Field(ge=0, lt=1)]


class Section(BaseModel):
    """A frozen group of config keys. The string under a field is its line in the manual."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        validate_by_name=True,
        serialize_by_alias=True,
        defer_build=True,
    )


class Target(Section):
    """A class or function named by `_target_`. Every other key is one of its arguments."""

    model_config = ConfigDict(extra="allow")

    target: str = Field(alias="_target_")
    """The dotted path of the class or function to call."""

    @property
    def arguments(self) -> dict[str, Any]:
        return dict(self.model_extra or {})

    def locate(self) -> Any:
        try:
            return hydra.utils.get_object(self.target)
        except (ImportError, ValueError, hydra.errors.HydraException) as error:
            raise UserError(
                f"Cannot import _target_ '{self.target}': {error.__cause__ or error}. "
                "Run gacli from the folder that holds the module, or install it."
            ) from error
