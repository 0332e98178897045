"""How each of PyTorch's operations becomes instructions. Importing a module here registers its rules."""

from reverie.compiler.tape.rules import copies, indexing, layers, operations, pointwise, products, reductions
from reverie.compiler.tape.rules.registry import can_run, lower

__all__ = ["can_run", "copies", "indexing", "layers", "lower", "operations", "pointwise", "products", "reductions"]
