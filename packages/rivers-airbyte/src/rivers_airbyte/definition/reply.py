"""The base of the models that Airbyte's replies are read into."""

from pydantic import BaseModel, ConfigDict
from pydantic.alias_generators import to_camel


class Reply(BaseModel):
    """Something that Airbyte sends. Airbyte adds fields freely, so unknown ones are ignored."""

    model_config = ConfigDict(alias_generator=to_camel, validate_by_name=True, hide_input_in_errors=True)
