import random

import pytest
import torch

from lora_graph import InputError
from lora_graph.weights import read as reading
from lora_graph.weights.read import blocks, read, read_block, read_rows, sharing
from lora_graph.weights.recipes import (
    ZEROS,
    Computed,
    Concat,
    Folded,
    Parameter,
    Reshape,
    Stored,
    Update,
    Values,
    permute,
    select,
)


def store(path, tensor):
    path.write_bytes(b"pad" + tensor.flatten().view(torch.uint8).numpy().tobytes())
    return Stored(path, 3, tuple(tensor.shape), tensor.dtype)


def fold(draw, recipe, value):
    # A convolution's factors flatten its last axes; experts keep a leading axis.
    flat = value.flatten(1) if draw.random() < 0.5 else value
    left = torch.randn(*flat.shape[:-1], 2)
    right = torch.randn(*flat.shape[:-2], 2, flat.shape[-1])
    value = value + 0.5 * (left @ right).reshape(value.shape)
    magnitude = None
    if draw.random() < 0.5:
        axis = draw.randrange(value.ndim)
        norm = value.norm(dim=axis, keepdim=True)
        magnitude = Values(torch.randn(norm.shape))
        value = value / norm * magnitude.tensor
    return Folded(recipe, Update(Values(left), Values(right), 0.5, magnitude)), value


def choose(draw, recipe, value):
    dim = draw.randrange(value.ndim)
    indices = [draw.randrange(ZEROS, value.shape[dim]) for _ in range(draw.choice([2, 5, 20]))]
    padded = torch.cat([value, torch.zeros_like(value.narrow(dim, 0, 1))], dim)
    return select(recipe, dim, indices), padded[(slice(None),) * dim + (indices,)]


def join(draw, recipe, value):
    dim, other = draw.randrange(value.ndim), torch.randn(value.shape)
    return Concat((recipe, Values(other)), dim), torch.cat([value, other], dim)


def turn(draw, recipe, value):
    dims = tuple(draw.sample(range(value.ndim), value.ndim))
    return permute(recipe, dims), value.permute(dims)


def reshape(draw, recipe, value):
    value = value.reshape(value.shape[::-1])
    return Reshape(recipe, tuple(value.shape)), value


def double(draw, recipe, value):
    return Computed("aten.mul.Tensor", (recipe, 2.0), (), recipe.shape, recipe.dtype), value * 2


@pytest.mark.parametrize("whole_rows_bytes", [0, 1 << 20])
def test_any_block_of_any_recipe_equals_plain_torch(tmp_path, monkeypatch, whole_rows_bytes):
    monkeypatch.setattr(reading, "_WHOLE_ROWS_BYTES", whole_rows_bytes)
    monkeypatch.setattr(reading, "BLOCK_VALUES", 16)
    torch.manual_seed(0)
    draw = random.Random(0)
    for _ in range(150):
        shape = [draw.randint(1, 7) for _ in range(draw.choice([2, 3]))]
        tensor = torch.randn(shape).to(draw.choice([torch.bfloat16, torch.float32]))
        recipe, value = Parameter("w", store(tmp_path / "w", tensor)), tensor.float()
        for step in draw.choices([fold, choose, join, turn, reshape, double], k=draw.randrange(4)):
            recipe, value = step(draw, recipe, value)
        assert recipe.shape == value.shape
        box = tuple(slice(*sorted(draw.sample(range(size + 1), 2))) for size in value.shape)
        with sharing():
            pieces = [read_block(recipe, block).flatten() for block in blocks(recipe.shape)]
        for got, expected in [
            (read(recipe), value),
            (read_block(recipe, box), value[box]),
            (read_rows(recipe, 1, 99), value[1:]),
            (torch.cat(pieces), value.flatten()),
        ]:
            torch.testing.assert_close(got, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("tensor", [torch.tensor(3), torch.tensor([True, False]), torch.ones(0, 2)])
def test_scalars_integers_and_empty_tensors_keep_their_values(tmp_path, tensor):
    torch.testing.assert_close(read(store(tmp_path / "w", tensor)), tensor)


def test_a_small_update_to_a_bf16_weight_is_not_rounded_away(tmp_path):
    base = store(tmp_path / "w", torch.ones(2, 2, dtype=torch.bfloat16))
    update = Update(Values(torch.ones(2, 1)), Values(torch.ones(1, 2)), 0.001)
    torch.testing.assert_close(read(Folded(base, update)), torch.full((2, 2), 1.001))


def test_a_file_that_is_cut_short_is_refused(tmp_path):
    recipe = store(tmp_path / "w", torch.ones(4, 4))
    recipe.file.write_bytes(recipe.file.read_bytes()[:-1])
    with pytest.raises(InputError, match="cut short"):
        read(recipe)
