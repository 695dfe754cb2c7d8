"""The supernodal Cholesky factorisation: `analyse` a pattern once, and `factor` any values on it."""

from sparsum._kernels.host.cholesky.factors import Factor, factor
from sparsum._kernels.host.cholesky.numeric import NotDefiniteError
from sparsum._kernels.host.cholesky.symbolic import Symbolic, analyse

__all__ = ["Factor", "NotDefiniteError", "Symbolic", "analyse", "factor"]
