"""The limits on names and ids in a request. A prompt or an answer may repeat each of them many times."""

from typing import Annotated

from pydantic import AfterValidator, Field

from latentserve.service.api.core.bodies import whole_characters

MAX_NAME = 256
MAX_ID = 16_384  # some gateways put a signature of several kilobytes into a tool call's id

Name = Annotated[str, Field(max_length=MAX_NAME), AfterValidator(whole_characters)]
Id = Annotated[str, Field(max_length=MAX_ID), AfterValidator(whole_characters)]
