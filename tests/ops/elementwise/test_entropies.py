import functools

import pytest
import torch
import torch.nn.functional as F
from oracle import HUGE, check, check_stays_sparse, dense, gradcheck, huge, sparse

pytestmark = pytest.mark.filterwarnings("ignore:reduction. 'mean'", "ignore:size_average and reduce")


def shares(*shape, format="coo", fill=0):
    A = sparse(*shape, format=format)
    return A.with_values(A.values().sigmoid(), fill_value=fill)


def positive(*shape):
    return dense(*shape).abs() + 0.1


LOSSES = {
    "cross": lambda: F.cross_entropy,
    "smoothed": lambda: functools.partial(F.cross_entropy, weight=positive(5), label_smoothing=0.2),
    "binary": lambda: F.binary_cross_entropy,
    "weighted": lambda: functools.partial(F.binary_cross_entropy, weight=positive(4, 1)),
    "logits": lambda: F.binary_cross_entropy_with_logits,
    "pos_weight": lambda: functools.partial(
        F.binary_cross_entropy_with_logits, weight=positive(1, 5), pos_weight=positive(5)
    ),
    "kl": lambda: F.kl_div,
    "log_target": lambda: functools.partial(F.kl_div, log_target=True),
}


@pytest.mark.parametrize("options", [{"reduction": x} for x in ("none", "sum", "mean")] + [{"size_average": False}])
@pytest.mark.parametrize("name", LOSSES)
def test_equals_dense(format, name, options):
    loss, input = functools.partial(LOSSES[name](), **options), shares(4, 5, fill=0.3)
    for target in (shares(4, 5, format=format), shares(4, 5, format=format, fill=0.1)):
        check(loss, input.to_dense(), target, is_sparse=False)
        check(loss, input, target)
    check(loss, input, target.to_dense(), is_sparse=False)


@pytest.mark.parametrize("reduction", ["none", "mean"])
@pytest.mark.parametrize("shape", [(5,), (9, 5), (3, 5, 4)])
def test_cross_entropy_at_any_rank_with_empty_samples(shape, reduction):
    pair = sparse(*shape, density=0.1), sparse(*shape, density=0.1).abs()
    check(functools.partial(LOSSES["smoothed"](), reduction=reduction), *pair)
    check(lambda A, T, w: F.cross_entropy(A, T, w, label_smoothing=0.1), *pair, positive(5))


def test_sparse_class_indices_and_weights():
    check(lambda X, y: F.cross_entropy(X, y, ignore_index=1), dense(6, 4), sparse(6, dtype=torch.int64))
    check(F.binary_cross_entropy_with_logits, sparse(4, 5), shares(4, 5), shares(5, fill=1), gradient=False)


def test_kl_div_broadcasts():
    check(functools.partial(F.kl_div, reduction="batchmean"), dense(4, 1), shares(4, 5, fill=0.1))
    check_stays_sparse(functools.partial(F.kl_div, reduction="sum"), dense(HUGE).requires_grad_(), huge())


@pytest.mark.parametrize("name", ["smoothed", "pos_weight", "kl"])
def test_derivatives(name):
    gradcheck(LOSSES[name](), sparse(4, 5), shares(4, 5, fill=0.1))


@pytest.mark.parametrize("name", ["cross", "logits", "kl"])
def test_half_floats(name):
    check(LOSSES[name](), sparse(4, 5).bfloat16(), shares(4, 5).bfloat16(), rtol=0.03, atol=0.01)


def test_huge(format):
    weight = positive(HUGE)
    for loss in (
        functools.partial(F.cross_entropy, weight=weight, label_smoothing=0.1, reduction="none"),
        functools.partial(F.binary_cross_entropy_with_logits, pos_weight=weight),
        functools.partial(F.kl_div, reduction="batchmean"),
    ):
        check_stays_sparse(loss, huge(format=format), huge(format=format))


@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        (lambda T: F.binary_cross_entropy(T[:2], T), ValueError, "same as input size"),
        (lambda T: F.cross_entropy(dense(4, 6), T), RuntimeError, "input's shape"),
        (lambda T: F.cross_entropy(T, T, positive(4)), RuntimeError, "each class"),
        (lambda T: F.cross_entropy(T, T, ignore_index=1), RuntimeError, "ignore_index"),
        (lambda T: F.cross_entropy(T, torch.arange(4)), NotImplementedError, "one-hot"),
        (lambda T: F.kl_div(T, T, reduction="max"), ValueError, "reduction"),
        (
            lambda T: F.binary_cross_entropy_with_logits(T, T, positive(4, 1), pos_weight=positive(5)),
            NotImplementedError,
            "expanded",
        ),
    ],
)
def test_bad_arguments(call, error, cause):
    with pytest.raises(error, match=cause):
        call(shares(4, 5))
