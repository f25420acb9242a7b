"""What all of the manifest's parts share."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, StringConstraints, ValidationError

# A size, or the name of a dynamic axis.
Shape = list[int | str]
# No part starts with a dot, so a manifest cannot point outside its bundle.
RelativePath = Annotated[str, StringConstraints(pattern=r"^\w[\w.-]*(/\w[\w.-]*)*$")]


class Schema(BaseModel):
    model_config = ConfigDict(defer_build=True)


def first_problem(error: Exception) -> str:
    """One line about a file that failed to parse or validate."""
    if not isinstance(error, ValidationError):
        return str(error)
    problem = error.errors()[0]
    place = ".".join(map(str, problem["loc"]))
    return f"{place}: {problem['msg']}" if place else problem["msg"]
