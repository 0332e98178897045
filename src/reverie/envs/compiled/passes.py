"""numba's passes over one of the user's functions, with ours among them."""

from typing import Any

from numba.core import inline_closurecall, ir
from numba.core.compiler import DefaultPassBuilder
from numba.core.compiler_machinery import FunctionPass, register_pass
from numba.core.typed_passes import NativeLowering
from numba.core.untyped_passes import InlineClosureLikes

from reverie.envs.compiled.comprehensions import paste_comprehensions
from reverie.envs.compiled.rewriting import Rewriter
from reverie.envs.compiled.scalars import ScalarLower


def _paste_inner_functions(state: Any) -> None:
    """numba's own pass, without two of its steps.

    One turns `np.array(a_list)` into calls that only work if they are left as they are. The other removes dead code,
    and takes `self.row()[0] = 1` for that.
    """
    ours = {"enable_inline_arraycall": False, "dead_code_elimination": _drop_unused_functions}
    usual = {name: vars(inline_closurecall)[name] for name in ours}
    vars(inline_closurecall).update(ours)
    try:
        InlineClosureLikes().run_pass(state)
    finally:
        vars(inline_closurecall).update(usual)


def _drop_unused_functions(code: Any) -> None:
    """With the copies of them, and the tuples of their closures."""
    while True:
        statements = [each for block in code.blocks.values() for each in block.body]
        made = [each for each in statements if isinstance(each, ir.Assign)]
        targets = {id(each): each.target for each in made}
        used = {var.name for each in statements for var in each.list_vars() if var is not targets.get(id(each))}
        unused = {id(each) for each in made if each.target.name not in used and _only_names(each.value)}
        if not unused:
            return
        for block in code.blocks.values():
            block.body = [each for each in block.body if id(each) not in unused]


def _only_names(value: Any) -> bool:
    return isinstance(value, ir.Var) or (isinstance(value, ir.Expr) and value.op in ("make_function", "build_tuple"))


@register_pass(mutates_CFG=True, analysis_only=False)
class _Rewrite(FunctionPass):
    _name = "reverie_environment"

    def __init__(self) -> None:
        FunctionPass.__init__(self)

    def run_pass(self, state: Any) -> bool:
        paste_comprehensions(state.func_ir)
        _paste_inner_functions(state)
        build, function = state.origin
        Rewriter(build, function, state.func_ir, state.args).rewrite()
        return True


@register_pass(mutates_CFG=True, analysis_only=False)
class _Lowering(NativeLowering):
    _name = "reverie_environment_lowering"

    @property
    def lowering_class(self) -> Any:
        return ScalarLower


def passes_for(state: Any) -> Any:
    """`state.origin` holds the `Build`, and what is known of the function."""
    manager = DefaultPassBuilder.define_nopython_pipeline(state)
    ours = {InlineClosureLikes: _Rewrite, NativeLowering: _Lowering}
    manager.passes = [(ours.get(each, each), about) for each, about in manager.passes]
    manager.finalize()
    return manager
