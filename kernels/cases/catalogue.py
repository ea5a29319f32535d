"""Every registered case, in the order of the ops."""

from collections.abc import Sequence

from latentserve.kernels.backend import Backend
from latentserve.kernels.cases import attention, elementwise, gemm, recurrence, sampler
from latentserve.kernels.cases.case import FULL_SIZES, Inputs, Lengths, Recipe
from latentserve.kernels.interceptor import Call
from latentserve.kernels.operands import Shape
from latentserve.kernels.ops import KERNELS

# Outputs that a case asks for so that they can be checked. A model does not, so they are not compiled.
CHECKED_OUTPUTS = ("lse", "rows_run")

_recipes = [
    recipe
    for module in (attention, elementwise, gemm, recurrence, sampler)
    for function in vars(module).values()
    for recipe in getattr(function, "recipes", ())
]
CASES: dict[tuple[str, str], Recipe] = {
    (recipe.kernel, recipe.name): recipe for recipe in sorted(_recipes, key=lambda recipe: KERNELS.index(recipe.kernel))
}
COMPILED: dict[str, Recipe] = {recipe.compiled_as: recipe for recipe in CASES.values() if recipe.compiled_as}


def cases_of(kernels: Sequence[str]) -> list[tuple[str, str]]:
    """List the keys in `CASES` of the diagnostics' cases for these ops."""
    return [key for key, recipe in CASES.items() if recipe.diagnostic and recipe.kernel in kernels]


def compile_call(backend: Backend, label: str, shape: Sequence[int], lengths: Lengths = ((1, 700), (40, 40))) -> Call:
    """Build the call `COMPILED[label]` at a real model's sizes, for a backend on the meta device.

    `shape` is (H, R, D, E, V, G).
    """
    call = COMPILED[label](Inputs(backend, Shape(*shape), lengths, sizes=FULL_SIZES)).call
    arguments = {name: value for name, value in call.arguments.items() if name not in CHECKED_OUTPUTS}
    return Call(call.backend, call.method, arguments)
