"""The JSON adapter file of the Rust crate entrenar: one layer's factors, as flat lists."""

import json
import math
from dataclasses import asdict, dataclass
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Self

import torch
from pydantic import BeforeValidator, ConfigDict, Field, FiniteFloat
from torch import Tensor

from lora_graph.errors import InputError
from lora_graph.manifest.schema import Schema, first_problem

VERSION = "1.0"
MAX_FILE_SIZE = 4 << 30
# Alpha and the quotient are each rounded to fp32, and then to the shortest decimal.
SCALE_TOLERANCE = 4 * 2**-24

AnyPath = str | PathLike[str]


@dataclass(frozen=True)
class AdapterMetadata:
    version: str
    rank: int
    alpha: float
    scale: float
    d_out: int
    d_in: int
    num_params: int


@dataclass(frozen=True, eq=False)
class LayerAdapter:
    """One layer's whole factors: A is [rank, d_in] and B is [d_out, rank]."""

    lora_a: Tensor
    lora_b: Tensor
    alpha: float

    @property
    def metadata(self) -> AdapterMetadata:
        (rank, d_in), d_out = self.lora_a.shape, len(self.lora_b)
        count = rank * d_in + d_out * rank
        return AdapterMetadata(VERSION, rank, self.alpha, self.alpha / rank, d_out, d_in, count)

    def require_fit(self, shape: tuple[int, ...], dtype: torch.dtype, name: AnyPath) -> None:
        """Raise unless the factors suit a weight of this [out, in] shape, and survive `dtype`."""
        own = [len(self.lora_b), self.lora_a.shape[1]]
        if own != list(shape):
            raise InputError(
                f"{name} is for a weight of shape {own}, but the base has shape {list(shape)}. "
                "Use the model that the adapter was trained on."
            )
        for key, factor in (("lora_a", self.lora_a), ("lora_b", self.lora_b)):
            if len(lost := factor[~factor.to(dtype).isfinite()]):
                raise InputError(
                    f"{name}: {key} holds {lost[0].item()}, which is not finite in {dtype}. "
                    "Check whether the training diverged."
                )

    def dumps(self) -> str:
        a, b = self.lora_a.flatten().tolist(), self.lora_b.flatten().tolist()
        file = _File.model_validate(asdict(self.metadata) | {"lora_a": a, "lora_b": b})
        return file.model_dump_json(indent=2) + "\n"

    @classmethod
    def read(cls, path: AnyPath) -> Self:
        """The factors in fp64, which holds whatever dtype they were saved from."""
        try:
            if (size := Path(path).stat().st_size) > MAX_FILE_SIZE:
                raise ValueError(f"it has {size} bytes, and the limit is {MAX_FILE_SIZE}")
            file = _parse(Path(path).read_bytes())
        except OSError as error:
            raise InputError(
                f"Cannot read the adapter {path} ({error.strerror}). Name a saved adapter's file."
            ) from error
        except (ValueError, RecursionError) as error:
            problem = first_problem(error) if isinstance(error, ValueError) else "nested too deeply"
            raise InputError(
                f"{path} is not a usable JSON adapter ({problem}). Save or copy it again."
            ) from error
        a, b = (torch.tensor(values, dtype=torch.float64) for values in (file.lora_a, file.lora_b))
        return cls(a.view(file.rank, file.d_in), b.view(file.d_out, file.rank), file.alpha)


def read_metadata(path: AnyPath) -> AdapterMetadata:
    """What one layer's file says of itself. It needs no base."""
    return LayerAdapter.read(path).metadata


def _whole_number(value: Any) -> Any:
    """Some writers have one type for all numbers, and spell 2 as 2.0."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


_Size = Annotated[int, BeforeValidator(_whole_number), Field(lt=2**63)]
_Values = Annotated[list[FiniteFloat], Field(fail_fast=True)]


class _File(Schema):
    model_config = ConfigDict(strict=True)

    version: str
    rank: _Size
    alpha: FiniteFloat
    d_out: _Size
    d_in: _Size
    scale: FiniteFloat
    lora_a: _Values
    lora_b: _Values


def _parse(content: bytes) -> _File:
    fields = json.loads(content, object_pairs_hook=_without_repeats)
    if not isinstance(fields, dict):
        raise ValueError("it must hold one object")
    if "version" in fields and fields["version"] != VERSION:
        raise ValueError(f"its version is {fields['version']!r:.40}, and only {VERSION!r} is known")
    file = _File.model_validate(fields)
    for key in ("rank", "d_out", "d_in"):
        if (size := getattr(file, key)) < 1:
            raise ValueError(f"{key} is {size}, and must be at least 1")
    for key, rows, columns in (("lora_a", file.rank, file.d_in), ("lora_b", file.d_out, file.rank)):
        if (count := len(getattr(file, key))) != rows * columns:
            raise ValueError(f"{key} has {count} values, not {rows} × {columns} = {rows * columns}")
    if not math.isclose(file.scale, file.alpha / file.rank, rel_tol=SCALE_TOLERANCE):
        raise ValueError(
            f"scale is {file.scale}, but alpha / rank is {file.alpha} / {file.rank} = "
            f"{file.alpha / file.rank}"
        )
    # Another program's notes are harmless, but a tensor would be dropped.
    for key in fields.keys() - _File.model_fields.keys():
        if isinstance(fields[key], list) and not all(isinstance(v, str) for v in fields[key]):
            raise ValueError(f"it has a list {key!r}, which the format does not know")
    return file


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if key in fields:
            raise ValueError(f"it gives {key!r} twice")
        fields[key] = value
    return fields
