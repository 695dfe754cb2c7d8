"""The layers that `sparsify` leaves. Pickled models name these classes, so this file cannot move.

Their state dict holds plain tensors, which is all that safetensors takes. The values go under the dense layer's key,
`weight`: `from_pretrained` raises on a weight of the wrong shape, but fills a missing one with random numbers.
"""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from sparsum._checkpoint import VERSION, rebuild
from sparsum._tensor import SparseTensor
from sparsum.nn import _replicas
from sparsum.nn._linear import SparseLinear

# The keys beside `weight`. They describe a CSR matrix of shape (out_features, in_features).
PATTERN_KEYS = ("sparsum_shape", "sparsum_crow_indices", "sparsum_col_indices")


def _checked_matrix(values: Tensor, shape: Tensor, *indices: Tensor) -> SparseTensor:
    pattern = rebuild(VERSION, "pattern", "csr", shape.tolist(), *indices)
    contents = rebuild(VERSION, "contents", pattern, values, 0)
    matrix: SparseTensor = rebuild(VERSION, "tensor", contents, False, False, False, {})
    return matrix


class ConvertedLinear(SparseLinear):
    """A SparseLinear that is always in CSR, and that may share its weight with others."""

    _tied: Sequence["ConvertedLinear"] = ()

    @staticmethod
    def _upright(weight: Any) -> Any:
        """A matrix of the shape of `weight`, as (out_features, in_features)."""
        return weight

    def set_weight(self, W: Tensor, optimizer: torch.optim.Optimizer | None = None) -> None:
        super().set_weight(self._upright(W), optimizer)

    def _replace(self, matrix: SparseTensor) -> None:
        super()._replace(matrix.tocsr())
        self._update_tied()

    def _update_tied(self) -> None:
        for layer in self._tied:
            _replicas.forget_broadcast(layer)
            layer.values, layer._resized = self.values, self._resized
            layer._hold(self._mask._pattern)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + "weight"] = self.values if keep_vars else self.values.detach()
        # Copies, since kernels trust the pattern's own arrays and a state dict can be written to.
        indices = [array.clone() for array in self._mask._pattern.arrays]
        arrays = torch.tensor(self._mask.shape, device=self.values.device), *indices
        destination.update({prefix + name: array for name, array in zip(PATTERN_KEYS, arrays, strict=True)})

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
        state_dict, key = dict(state_dict), prefix + "weight"
        arrays = [state_dict.pop(prefix + name) for name in PATTERN_KEYS if prefix + name in state_dict]
        if isinstance(weight := state_dict.get(key), SparseTensor) and weight.dim() == 2:
            state_dict[key] = self._upright(weight).tocsr()
        elif weight is not None:
            if len(arrays) < len(PATTERN_KEYS):
                error_msgs.append(f"{key} lacks one of {PATTERN_KEYS}: load a dense checkpoint before sparsify")
                return
            try:
                state_dict[key] = _checked_matrix(weight, *arrays)
            except (ValueError, TypeError, IndexError) as error:
                error_msgs.append(f"{key} cannot be read: {error}")
                return
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )
        self._update_tied()


class ConvertedConv1D(ConvertedLinear):
    """Hugging Face's Conv1D, whose `weight` keeps its shape of (in_features, out_features)."""

    @property
    def weight(self) -> SparseTensor:
        return cast(SparseTensor, self._matrix().t())

    @staticmethod
    def _upright(weight: Any) -> Any:
        return weight.T

    def _product(self, input: Tensor) -> Tensor:
        return torch.nn.functional.linear(input, self._matrix(), self.bias)
