"""A linear layer whose weight is sparse and whose parameters are plain tensors."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import Parameter

from sparsum._autograd.moves import gather
from sparsum._ops import checks
from sparsum._ops.construct import asarray
from sparsum._pattern import Pattern
from sparsum._pattern.combine import is_equal, locate
from sparsum._tensor import SparseTensor, values_at, wrap
from sparsum._tensor.fill import require_zero_fill
from sparsum.nn import _replicas

# Optimiser state that does not start at zero (Adagrad's, Rprop's), and the option that it starts at.
STARTS_AT = {"sum": "initial_accumulator_value", "step_size": "lr"}


def _as_weight(weight: Any, shape: tuple[int, int] | None = None) -> SparseTensor:
    matrix = asarray(weight).detach()
    if matrix.dim() != 2 or shape not in (None, matrix.shape):
        raise ValueError(
            f"the weight needs the shape {shape or '(out_features, in_features)'}, not {tuple(matrix.shape)}"
        )
    require_zero_fill("SparseLinear", matrix)
    return matrix


class SparseLinear(torch.nn.Module):
    """`input @ weight.T + bias`, for a sparse `weight` of shape (out_features, in_features). Both are copied.

    The parameters are `values`, in the order of `weight.values()`, and `bias`. Both are plain tensors, so fused
    optimisers and DistributedDataParallel take them. The state dict holds `weight` and `bias`, as nn.Linear's does.
    """

    values: Parameter
    bias: Parameter | None
    _broadcast_fingerprint: Tensor

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        super().__init__()
        matrix = _as_weight(weight)
        self.out_features, self.in_features = matrix.shape
        self.values = Parameter(matrix.values().clone(memory_format=torch.contiguous_format))
        if bias is not None:
            bias = checks.as_dense(bias, "bias").detach().to(self.values, copy=True)
            if bias.shape != (self.out_features,):
                raise ValueError(f"bias must be None or have the shape ({self.out_features},), not {tuple(bias.shape)}")
        self.register_parameter("bias", None if bias is None else Parameter(bias))
        self._resized = False
        self._hold(matrix._pattern)

    @classmethod
    def from_dense(cls, linear: torch.nn.Linear, mask: Tensor) -> Self:
        """A copy of `linear` with the weights, zeros too, at which the dense or sparse `mask` is not zero."""
        kept = _as_weight(mask, (linear.out_features, linear.in_features)).eliminate_zeros()
        pattern = kept._pattern.to(linear.weight.device)
        layer = cls(wrap(pattern, values_at(linear.weight.detach(), pattern)), linear.bias)
        layer.values.requires_grad_(linear.weight.requires_grad)
        if layer.bias is not None:
            layer.bias.requires_grad_(linear.bias.requires_grad)
        return layer.train(linear.training)

    @property
    def weight(self) -> SparseTensor:
        """The weight matrix. It shares `values`, and gradients through it reach them. Its pattern is read-only."""
        weight = self._mask.with_values(self.values)
        if not torch.compiler.is_compiling():
            weight._contents.lent = True
        return weight

    def forward(self, input: Tensor) -> Tensor:
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            _replicas.check_same_pattern(self._fingerprint, self._broadcast_fingerprint)
            if not torch.compiler.is_compiling() and self._resized:
                self._resized = not _replicas.check_buckets()
        return torch.nn.functional.linear(input, self.weight, self.bias)

    def set_weight(self, W: Tensor, optimizer: torch.optim.Optimizer | None = None) -> None:
        """Copy in a weight of the same shape and any pattern, in this layer's dtype and on its device.

        `values` stays the same object. Its gradient and its state in `optimizer` follow their positions: those of
        dropped entries are dropped, and new entries start afresh.
        """
        matrix = _as_weight(W, (self.out_features, self.in_features)).to(self.values)
        moved = {} if optimizer is None else self._moved_state(optimizer, matrix._pattern)
        self._replace(matrix)
        if optimizer is not None and moved:
            optimizer.state[self.values].update(moved)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, nnz={self._mask.nnz}, bias={self.bias is not None}"

    def _hold(self, pattern: Pattern) -> None:
        # Not a buffer, which DDP would try to broadcast. It gets the fingerprint, in floats so that averaging keeps it.
        self._mask = wrap(pattern, torch.ones(pattern.nnz, dtype=torch.bool, device=pattern.device))
        self._fingerprint = _replicas.fingerprint(pattern)
        self.register_buffer("_broadcast_fingerprint", self._fingerprint.float(), persistent=False)

    def _moved(self, per_entry: Tensor, pattern: Pattern, start: float = 0) -> Tensor:
        source = locate(pattern, self._mask._pattern)
        return gather(per_entry.detach(), source, distinct=True, fill=start)

    def _moved_state(self, optimizer: torch.optim.Optimizer, pattern: Pattern) -> dict[str, Tensor]:
        group = next((g for g in optimizer.param_groups if any(p is self.values for p in g["params"])), None)
        if group is None:
            raise ValueError("the optimizer does not hold this layer's values: pass the one that trains it, or None")
        if isinstance(optimizer, torch.optim.LBFGS):
            raise ValueError("LBFGS keeps one history for all parameters, which cannot be moved: make a new optimizer")
        return {
            name: self._moved(state, pattern, float(group.get(STARTS_AT.get(name, ""), 0)))
            for name, state in optimizer.state.get(self.values, {}).items()
            if isinstance(state, Tensor) and state.shape == self.values.shape
        }

    def _replace(self, matrix: SparseTensor) -> None:
        values, pattern = self.values, matrix._pattern
        if not self._mask.is_meta and is_equal(self._mask._pattern, pattern):
            values.detach().copy_(matrix.values())
            return
        with torch.inference_mode(values.is_inference()):
            # New memory, since an earlier `weight` or state dict still reads the old in the old order.
            new = matrix.values().clone(memory_format=torch.contiguous_format)
            gradient = None if values.grad is None else self._moved(values.grad, pattern)
            if new.shape != values.shape:
                # A graph that is still alive keeps the node that checks gradients for the old shape, and autograd
                # makes a new one only when the dtype changes.
                values.data = new.new_empty(0, dtype=torch.float32 if new.dtype == torch.float64 else torch.float64)
                self._resized = True
            values.data, values.grad = new, gradient
            self._hold(pattern)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        # Meta indices cannot move. After `to_empty`, a checkpoint brings the pattern.
        if self._mask.device != self.values.device and not self._mask.is_meta:
            self._hold(self._mask._pattern.to(self.values.device))
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination[prefix + "weight"] = self._mask.with_values(self.values if keep_vars else self.values.detach())
        super()._save_to_state_dict(destination, prefix, keep_vars)
        del destination[prefix + "values"]

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        key, shape = prefix + "weight", (self.out_features, self.in_features)
        # torch loads the rest, and runs the hooks that may rename keys. It knows `values`, but not `weight`.
        missing: list[str] = []
        unexpected: list[str] = []
        if prefix + "values" in state_dict:
            state_dict = {name: value for name, value in state_dict.items() if name != prefix + "values"}
            unexpected.append(prefix + "values")
        super()._load_from_state_dict(state_dict, prefix, local_metadata, strict, missing, unexpected, error_msgs)
        missing_keys += [name for name in missing if name != prefix + "values"]
        unexpected_keys += [name for name in unexpected if name != key]
        weight = state_dict.get(key)
        if weight is None:
            missing_keys.append(key)
        elif not isinstance(weight, SparseTensor) or weight.fill_value != 0:
            error_msgs.append(f"{key} must be a SparseTensor whose fill_value is 0: see SparseLinear.from_dense")
        elif weight.shape != shape:
            error_msgs.append(f"size mismatch for {key}: the checkpoint has {tuple(weight.shape)}, the model {shape}")
        elif local_metadata.get("assign_to_params_buffers"):
            self.values = Parameter(weight.detach().values(), self.values.requires_grad)
            self._hold(weight._pattern)
        else:
            self._replace(weight.detach().to(self.values))
