"""The base of the models that Airbyte's replies are read into."""

from typing import Any, Self

from pydantic import BaseModel, ConfigDict
from pydantic.alias_generators import to_camel


class Reply(BaseModel):
    """Something that Airbyte sends. Airbyte adds fields freely, so unknown ones are ignored in its replies."""

    model_config = ConfigDict(alias_generator=to_camel, validate_by_name=True, hide_input_in_errors=True)

    def __new__(cls, **given: Any) -> Self:
        """In a call by hand an unknown field is a typo. pydantic passes nothing here when it reads a reply."""
        for name in given:
            if not any(name in (known, to_camel(known)) for known in cls.model_fields):
                raise ValueError(f"{cls.__name__} has no field {name!r}. It has: {', '.join(cls.model_fields)}")
        return super().__new__(cls)
