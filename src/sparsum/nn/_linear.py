"""A linear layer whose weight is sparse and whose parameters are plain tensors."""

import functools
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import Parameter

from sparsum._ops.common import checks
from sparsum._ops.create.construct import asarray
from sparsum._ops.hooks.optimizers import note_replaced
from sparsum._pattern import Pattern
from sparsum._pattern.combine import is_equal
from sparsum._tensor import SparseTensor, values_at, wrap
from sparsum._tensor.aliases import lend
from sparsum._tensor.fill import require_zero_fill
from sparsum._torch import version_of
from sparsum.nn import _optimizer_state, _replicas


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
        return self._matrix()

    def _matrix(self) -> SparseTensor:
        weight = self._mask.with_values(self.values)
        if not torch.compiler.is_compiling():
            lend(weight)
            if (node := weight.grad_fn) is not None:
                node.register_prehook(functools.partial(self._check_gradient_fits, self._checksum))
        return weight

    def forward(self, input: Tensor) -> Tensor:
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            if not torch.compiler.is_compiling():
                _replicas.broadcast_if_ddp_does_not(self, self._broadcast_fingerprint)
            _replicas.check_same_pattern(self._fingerprint, self._broadcast_fingerprint)
            if not torch.compiler.is_compiling() and self._resized:
                self._resized = not _replicas.check_buckets()
        elif not torch.compiler.is_compiling():
            self._check_copied_values()
        return self._product(input)

    def _product(self, input: Tensor) -> Tensor:
        return torch.nn.functional.linear(input, self.weight, self.bias)

    def set_weight(self, W: Tensor, optimizer: torch.optim.Optimizer | None = None) -> None:
        """Copy in a weight of the same shape and any pattern, in this layer's dtype and on its device.

        `values` stays the same object. Its gradient and its optimiser state follow their positions: those of dropped
        entries are dropped, and new entries start afresh. The state in `optimizer` moves now, and any other's when
        that next steps or is saved.
        """
        matrix = _as_weight(W, (self.out_features, self.in_features)).to(self.values)
        if optimizer is None:
            return self._replace(matrix)
        if not any(p is self.values for group in optimizer.param_groups for p in group["params"]):
            raise ValueError("the optimizer does not hold this layer's values: pass the one that trains it, or None")
        if isinstance(optimizer, torch.optim.LBFGS):
            raise ValueError("LBFGS keeps one history for all parameters, which cannot be moved: make a new optimizer")
        _optimizer_state.follow(optimizer)
        _optimizer_state.note_orders(optimizer)
        self._replace(matrix)
        _optimizer_state.follow(optimizer)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, nnz={self._mask.nnz}, bias={self.bias is not None}"

    def _hold(self, pattern: Pattern) -> None:
        # Not a buffer, which DDP would try to broadcast. It gets the fingerprint, in floats so that averaging keeps it.
        self._mask = wrap(pattern, torch.ones(pattern.nnz, dtype=torch.bool, device=pattern.device))
        self._checksum = _replicas.checksum(pattern)
        self._fingerprint = _replicas.fingerprint(self._checksum, pattern.device)
        self.register_buffer("_broadcast_fingerprint", self._fingerprint.float(), persistent=False)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._hold(self._mask._pattern)
        _optimizer_state.watch(self)

    def _check_copied_values(self) -> None:
        """AveragedModel takes another layer's values by position, and writes that layer's fingerprint here too."""
        written = self._broadcast_fingerprint
        if not written.is_inference() and version_of(written):
            _replicas.check_same_pattern(self._fingerprint, written)

    def _check_gradient_fits(self, checksum: int, gradients: Any) -> None:
        if checksum != self._checksum:
            raise RuntimeError(
                "this SparseLinear's pattern changed between the forward and the backward pass, so the gradient would "
                "land on other entries: call backward() before set_weight or loading"
            )

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "values":
            _optimizer_state.watch(self)

    def _replace(self, matrix: SparseTensor) -> None:
        values, pattern = self.values, matrix._pattern
        _replicas.forget_broadcast(self)
        _optimizer_state.watch(self)  # A shallow copy may have taken this layer's place.
        if not self._mask.is_meta and is_equal(self._mask._pattern, pattern):
            values.detach().copy_(matrix.values())
            return
        if values.is_cpu and values.is_shared():
            raise RuntimeError(
                "a new pattern would not reach the processes that share this SparseLinear: "
                "change it before share_memory(), or change a copy.deepcopy of the layer"
            )
        with torch.inference_mode(values.is_inference()):
            # New memory, since an earlier `weight` or state dict still reads the old in the old order.
            new = matrix.values().clone(memory_format=torch.contiguous_format)
            gradient = values.grad
            if gradient is not None:
                gradient = _optimizer_state.moved(gradient, self._mask._pattern, pattern)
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
        _optimizer_state.watch(self)
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        self._check_copied_values()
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
            note_replaced(self.values, self, "values")
            self.values = Parameter(weight.detach().values(), self.values.requires_grad)
            self._hold(weight._pattern)
        else:
            self._replace(weight.detach().to(self.values))
