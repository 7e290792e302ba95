"""The parts of the language that do not go through the builder: control flow, reductions, libdevice."""

import ast
import builtins
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import triton.language as tl
from triton.language import standard
from triton.runtime.interpreter import ASTTransformer, FunctionRewriter
from triton.runtime.interpreter import interpreter_semantic as semantic

from .builder import agreed
from .values import Value, converted

_UFUNCS = {
    standard._sum_combine.fn: np.add,
    standard._prod_combine.fn: np.multiply,
    standard._elementwise_max.fn: np.fmax,
    standard._elementwise_min.fn: np.fmin,
}
LIBDEVICE = {
    "exp": np.exp,
    "exp2": np.exp2,
    "expm1": np.expm1,
    "fast_expf": np.exp,
    "log": np.log,
    "log1p": np.log1p,
    "log2": np.log2,
    "nearbyint": np.rint,
    "rint": np.rint,
    "sqrt": np.sqrt,
    "tanh": np.tanh,
}


def _tensor(data: np.ndarray, dtype: tl.dtype) -> tl.tensor:
    shape = list(data.shape[1:])
    return tl.tensor(converted(data, dtype), tl.block_type(dtype, shape) if shape else dtype)


def elementwise(function: Callable[[np.ndarray], np.ndarray]) -> Callable[[tl.tensor], tl.tensor]:
    return lambda operand: tl.tensor(Value(function(operand.handle.data), operand.dtype), operand.type)


def truth(condition: tl.tensor) -> bool:
    data = condition.handle.data
    # A kernel cannot branch on a block; it is Triton's front end asking whether there is one.
    return data.size != len(data) or agreed(data.astype(bool))


def index(scalar: tl.tensor) -> int:
    return int(agreed(scalar.handle.data))


def loop(start: Any, stop: Any = None, step: Any = None, *hints: Any, **more: Any) -> Iterator[tl.tensor]:
    """`range` in a kernel. Programs stay together if they loop equally often, whatever their bounds."""
    if stop is None:
        start, stop = 0, start
    bounds = [semantic.to_tensor(bound) for bound in (start, stop, 1 if step is None else step)]
    first, last, stride = (bound.handle.data.reshape(-1).astype(np.int64) for bound in bounds)
    dtype = tl.int64 if any(bound.dtype.primitive_bitwidth == 64 for bound in bounds) else tl.int32
    for turn in range(agreed(np.maximum(-((first - last) // stride), 0))):
        yield _tensor(first + turn * stride, dtype)


def _extreme(of_tensors: str, of_constants: Callable[..., Any]) -> Callable[..., Any]:
    def extreme(first: Any, *others: Any) -> Any:
        if not any(isinstance(operand, tl.tensor) for operand in (first, *others)):
            return of_constants(first, *others)
        for other in others:
            first = getattr(tl, of_tensors)(first, other)
        return first

    return extreme


def _logical(method: str, deciding: bool) -> Callable[..., Any]:
    """`and` and `or` stop early at a constant, but combine tensors element by element."""

    def logical(*operands: Callable[[], Any]) -> Any:
        tensors = []
        for operand in operands:
            value = operand()
            if isinstance(value, tl.tensor):
                tensors.append(value)
            elif bool(value) == deciding:
                return value
        return functools.reduce(getattr(tl.tensor, method), tensors) if tensors else value

    return logical


# Python's own names and operators, as Triton's compiler reads them.
BUILTINS = {
    "range": loop,
    "min": _extreme("minimum", builtins.min),
    "max": _extreme("maximum", builtins.max),
    "__And": _logical("logical_and", False),
    "__Or": _logical("logical_or", True),
    "__Not": lambda value: value == 0 if isinstance(value, tl.tensor) else not value,
}


class _OperatorsAsCalls(ASTTransformer):
    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        return super().visit_Assign(self.generic_visit(node))

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        no_arguments = ast.arguments([], [], None, [], [], None, [])
        return self._call(node.op, [ast.Lambda(no_arguments, self.visit(value)) for value in node.values])

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        self.generic_visit(node)
        return self._call(node.op, [node.operand]) if isinstance(node.op, ast.Not) else node

    def visit_While(self, node: ast.While) -> ast.AST:
        """`for _ in __While(): if not test: break; body`, so that the schedule sees each turn."""
        self.generic_visit(node)
        leave = ast.copy_location(ast.If(node.test, [ast.Pass()], [ast.Break()]), node.test)
        turns = ast.For(ast.Name("__turn", ast.Store()), self._call(node, []), [leave, *node.body], [])
        return ast.copy_location(turns, node)

    def _call(self, operator: ast.AST, arguments: list[ast.expr]) -> ast.Call:
        return ast.Call(ast.Name(f"__{type(operator).__name__}", ast.Load()), arguments, [])


class Rewriter(FunctionRewriter):
    ast_transformer = _OperatorsAsCalls()


def _combine(function: Any, dtypes: list[tl.dtype], *operands: np.ndarray) -> list[np.ndarray]:
    """Call a kernel's own combining function on whole arrays."""
    operands = np.broadcast_arrays(*operands)
    results = function(*(_tensor(data, dtype) for data, dtype in zip(operands, dtypes * 2, strict=True)))
    results = [results] if isinstance(results, tl.tensor) else results
    return [np.broadcast_to(result.handle.data, operands[0].shape) for result in results]


def _along_last_axis(inputs: Any, axis: int | None) -> tuple[list[np.ndarray], list[tl.dtype]]:
    tensors = [inputs] if isinstance(inputs, tl.tensor) else list(inputs)
    arrays = np.broadcast_arrays(*(tensor.handle.data for tensor in tensors))
    if axis is None:
        moved = [data.reshape(len(data), -1) for data in arrays]
    else:
        moved = [np.moveaxis(data, _array_axis(axis), -1) for data in arrays]
    return moved, [tensor.dtype for tensor in tensors]


def _array_axis(axis: int) -> int:
    return int(axis) + 1 if int(axis) >= 0 else int(axis)


def _like(inputs: Any, arrays: list[np.ndarray], dtypes: list[tl.dtype]) -> Any:
    tensors = tuple(_tensor(data, dtype) for data, dtype in zip(arrays, dtypes, strict=True))
    return tensors[0] if isinstance(inputs, tl.tensor) else tensors


def reduce(input: Any, axis: Any, combine_fn: Any, keep_dims: bool = False, **context: Any) -> Any:
    axis = tl.core._unwrap_if_constexpr(axis)
    arrays, dtypes = _along_last_axis(input, axis)
    name = combine_fn.fn.__name__
    if combine_fn.fn in _UFUNCS:
        arrays = [_UFUNCS[combine_fn.fn].reduce(arrays[0], axis=-1)]
    elif name.startswith(("_argmax_combine", "_argmin_combine")):
        best = (np.argmax if "max" in name else np.argmin)(arrays[0], axis=-1, keepdims=True)
        arrays = [np.take_along_axis(data, best, -1)[..., 0] for data in arrays]
    else:
        while arrays[0].shape[-1] > 1:  # block sizes are powers of two
            evens, odds = [data[..., ::2] for data in arrays], [data[..., 1::2] for data in arrays]
            arrays = _combine(combine_fn, dtypes, *evens, *odds)
        arrays = [data[..., 0] for data in arrays]
    if keep_dims and axis is None:
        rank = len((input if isinstance(input, tl.tensor) else input[0]).shape)
        arrays = [data.reshape(-1, *[1] * rank) for data in arrays]
    elif keep_dims:
        arrays = [np.expand_dims(data, _array_axis(axis)) for data in arrays]
    return _like(input, arrays, dtypes)


def scan(input: Any, axis: Any, combine_fn: Any, reverse: bool = False, **context: Any) -> Any:
    arrays, dtypes = _along_last_axis(input, axis)
    direction = slice(None, None, -1 if reverse else 1)
    arrays = [data[..., direction] for data in arrays]
    if combine_fn.fn in _UFUNCS:
        arrays = [_UFUNCS[combine_fn.fn].accumulate(arrays[0], axis=-1)]
    else:
        reach = 1
        while reach < arrays[0].shape[-1]:
            rolled = [np.roll(data, reach, -1) for data in arrays]
            combined = _combine(combine_fn, dtypes, *rolled, *arrays)
            has_earlier = np.arange(arrays[0].shape[-1]) >= reach
            arrays = [np.where(has_earlier, new, old) for new, old in zip(combined, arrays, strict=True)]
            reach *= 2
    return _like(input, [np.moveaxis(data[..., direction], -1, _array_axis(axis)) for data in arrays], dtypes)
