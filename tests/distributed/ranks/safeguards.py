"""Run on every rank: what could go wrong between ranks gives the serial answer, or raises on all."""

import sys
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from oracle import dense, sparse
from serial_oracle import WORLD, assert_same, distribute
from torch.nn.utils import clip_grad_norm_, clip_grads_with_norm_, get_total_norm

import sparsum as ss
import sparsum.distributed as sd
from sparsum._torch import gloo_timeout
from sparsum.distributed import _blockwise, _construct, _devices, _envelope, _lineage

N = 2 * WORLD.size
IS_LAST = WORLD.rank == WORLD.size - 1


def line():
    """Each rank talks to its neighbours only."""
    return ss.diags([-1.0, 3.0, -1.0], offsets=[-1, 0, 1], shape=(N, N), dtype=torch.float64).tocsr()


def nudged(tensor):
    """On the last rank, one element is a rounding error away."""
    tensor = tensor.clone()
    (tensor.values() if isinstance(tensor, ss.SparseTensor) else tensor.view(-1))[-1] *= 1 + IS_LAST * 2**-52
    return tensor


def written(array, write):
    write(array)
    return array


def plain_tensors_that_differ_raise():
    A, X = distribute(line(), "even"), distribute(dense(N, 2), "even")
    W, x = nudged(dense(2, 2)).requires_grad_(), nudged(dense(N))
    moved = ss.eye(N, k=1 if IS_LAST else -1)

    for fault in (
        lambda: F.linear(X, W).gather(),
        lambda: (A @ F.linear(X, W)).relu().sum(),
        lambda: F.linear(X, W).larray.sum().backward(),
        lambda: F.layer_norm(X, (2,), W[1]).amax(0),
        lambda: (A @ x).norm(),
        lambda: (A * nudged(line())).tocsc(),
        lambda: (X * float(IS_LAST)).mean(),
        lambda: ss.linalg.cg(A, x),
        lambda: ss.linalg.cg(A, X[:, 0] * x),
        lambda: written(X.clone(), lambda Y: Y[:, 0].mul_(x)).sum(),
        lambda: written(A.clone(), lambda B: B.larray.add_(1.0 * IS_LAST)).gather(),
        lambda: (X.long() if IS_LAST else X).gather(),
        lambda: sd.array(F.linear(X, W).larray.detach(), is_split=0),
        lambda: sd.replicated(W),
        lambda: sd.array(x, split=0),
        lambda: sd.array(x),
        lambda: sd.sparse_csr_matrix(nudged(line()), split=0),
        lambda: sd.sparse_csc_matrix(moved, split=1),
    ):
        with pytest.raises(ValueError, match=r"differs between the ranks|contents of the whole"):
            fault()
    product = A @ (X * x[:, None])
    if IS_LAST:
        with pytest.raises(ValueError, match="differs between the ranks"):
            product.larray.sum()


def a_weight_is_read_again_and_a_constant_after_a_write(patch):
    patch.setattr(_lineage, "_LARGE_CONSTANT", 0)
    patch.setattr(_lineage, "_SAMPLE", 1)  # The first element.
    X, weight, constant, buffer = distribute(dense(N, 2), "even"), dense(2).requires_grad_(), dense(2), dense(2)
    for plain, alias in ((weight, weight.data[1:]), (constant, constant[1:]), (buffer, buffer.data)):
        (X @ plain).sum()
        alias.add_(IS_LAST)
        with pytest.raises(ValueError, match="differs between the ranks"):
            (X @ plain).sum()


def one_rank_may_work_alone():
    whole = dense(1, 2)  # The other ranks' blocks are empty, and torch takes short cuts with those.
    X = distribute(whole, "even")
    if IS_LAST:
        F.linear(X, torch.full((2, 2), 1.0 * WORLD.rank, dtype=X.dtype))[:].clone().mul_(2).larray.sum()
    assert_same(sd.array(X.larray, is_split=0), whole)
    assert_same(X[:, :1].contiguous().type_as(X.larray), whole[:, :1])
    assert F.dropout(X).gather().shape == whole.shape


def gradients_through_blocks():
    whole = dense(N, 2)
    X = distribute(whole, "even")

    def rebuilt(block):
        return sd.array(block, is_split=0)

    for weight, function in [
        (dense(), lambda x, k: k * x),
        (dense(3, 2), F.linear),
        (ss.asarray(dense(3, 2)), F.linear),
    ]:
        (expected,) = torch.autograd.grad(function(whole, weight.requires_grad_()).square().sum(), weight)
        for loss in (
            rebuilt(function(X.larray, sd.replicated(weight))).square().sum(),
            function(X.larray, sd.replicated(weight)).square().sum(),
            function(X, sd.replicated(weight)).square().sum(),
        ):
            assert_same(torch.autograd.grad(loss, weight)[0], expected)
    (expected,) = torch.autograd.grad((whole.requires_grad_() - whole.mean()).pow(3).sum(), whole)
    rebuilt(X.requires_grad_().larray - sd.replicated(X.mean())).pow(3).sum().backward()
    assert_same(X.grad, expected)
    k = dense().requires_grad_()
    written(X.detach().clone(), lambda Y: Y.larray.mul_(sd.replicated(k))).sum().backward()
    assert_same(k.grad, whole.sum())
    assert_same(torch.func.grad(lambda k: rebuilt(X.detach().larray * sd.replicated(k)).sum())(k), whole.sum())
    own = torch.full((2,), 1.0 + WORLD.rank, requires_grad=True)
    rebuilt(own.square()).sum().backward()
    assert_same(own.grad, 2 * own.detach())


def a_share_of_a_gradient_raises():
    X, k = distribute(dense(N, 2), "even").requires_grad_(), dense().requires_grad_()
    unseeded = torch.nn.Parameter(nudged(dense(2, 2)))
    for fault in (
        lambda: sd.sparse_csr_matrix(k * ss.eye(1, N, k=WORLD.rank, dtype=k.dtype), is_split=0),
        lambda: sd.array(X.larray * k if IS_LAST else X.larray, is_split=0),
        lambda: sd.array(X.larray @ unseeded, is_split=0),
        lambda: sd.array(X.larray - X.mean(), is_split=0),
        lambda: (X.larray - X.mean()).square().sum().backward(),
        lambda: X.gather()[WORLD.rank].sum().backward(),
        lambda: X * (k * sd.replicated(k)),
        lambda: torch.func.grad(lambda k: sd.array(X.detach().larray * k, is_split=0).sum())(k),
        lambda: written(X.clone(), lambda Y: Y.larray.mul_(k)).sum(),
        lambda: written(X.detach().clone(), lambda Y: Y[:, 0].larray.copy_(k)).double(),
        lambda: written(X.clone(), lambda Y: Y.larray.sub_(X.mean())).larray,
        lambda: written(distribute(line(), "even"), lambda A: A.larray.mul_(k)) @ X,
        lambda: ss.linalg.cg(written(distribute(line(), "even"), lambda A: A.larray.mul_(k)), X),
    ):
        with pytest.raises((RuntimeError, ValueError), match=r"sd\.replicated"):
            fault()


def clipping_has_the_serial_result():
    wholes = [sparse(N, N, format="csr"), dense(N, 2), dense(2)]
    A, X, w = parts = [distribute(x, how) for x, how in zip(wholes, ("uneven", "even", "plain"), strict=True)]
    for first, second, third in (wholes, parts):
        (first.requires_grad_() @ second.requires_grad_() @ third.requires_grad_()).square().sum().backward()
    norm = get_total_norm([A.grad.norm(), X.grad.norm(), w.grad])
    clip_grads_with_norm_([A.larray, X.larray, w], 0.01, norm)
    assert_same(norm, clip_grad_norm_(wholes, 0.01))
    for part, whole in zip(parts, wholes, strict=True):
        assert_same(part.grad, whole.grad)


def errors_in_one_block_reach_every_rank():
    X, Z = sd.array([6] * N, split=0), sd.array([1] * (N - 1) + [0], split=0)
    for fault in (
        lambda: X // Z,
        lambda: X.clone().remainder_(Z),
        lambda: torch.div(X, Z, rounding_mode="trunc"),
        lambda: X[:1] % 0,
        lambda: F.binary_cross_entropy(2.0 - Z, X / 6),
    ):
        with pytest.raises(RuntimeError, match="on rank"):
            fault()
    with pytest.raises(RuntimeError, match="different calls"):
        (X if IS_LAST else Z).sum()
    assert X.sum() == 6 * N


def the_users_messages_never_meet_ours():
    A, x = distribute(line(), "even"), distribute(torch.ones(N, dtype=torch.float64), "even")
    after, before = (WORLD.rank + 1) % WORLD.size, (WORLD.rank - 1) % WORLD.size
    own, arrived = torch.tensor([7.0 + WORLD.rank]), torch.zeros(1)
    if dist.is_initialized():
        pending = dist.irecv(arrived, before, tag=_envelope.ENVELOPE_TAG)
    else:
        world = sys.modules["mpi4py.MPI"].COMM_WORLD
        pending = world.Irecv(arrived.numpy())  # From any rank, on any tag.
    assert (A @ x).sum() == N + 2
    dist.send(own, after, tag=_envelope.ENVELOPE_TAG) if dist.is_initialized() else world.Send(own.numpy(), after)
    pending.wait() if dist.is_initialized() else pending.Wait()
    assert arrived == 7 + before


def our_group_has_the_users_time_limit():
    if dist.is_initialized():
        assert gloo_timeout(dist.new_group(timeout=timedelta(hours=2))) == timedelta(hours=2)


def ranks_share_no_gpu_unawares(patch):
    def check(visible, index):
        patch.setattr(torch.cuda, "device_count", lambda: len(visible))
        patch.setattr(torch.cuda, "get_device_properties", lambda n: SimpleNamespace(uuid=visible[n]))
        _devices.check_gpus(WORLD, torch.device("cuda", index))

    check(range(WORLD.size), WORLD.rank)
    check([WORLD.rank], 0)
    with pytest.raises(RuntimeError, match="set_device"):
        check(range(WORLD.size), 0)
    with pytest.warns(UserWarning, match="share GPUs"):
        check([0], 0)
    for module in (_blockwise, _construct):  # Data reaches a device through either.
        patch.setattr(module, "check_gpus", lambda _, device: asked.append(device.type))
    asked = []
    sd.array([1.0] * N, split=0).to("meta")
    assert asked == ["cpu", "meta"]
    patch.setattr(_devices.socket, "gethostname", lambda: f"host {WORLD.rank}")
    check(range(WORLD.size), 0)


def run():
    torch.manual_seed(0)
    if WORLD.size > 3 and dist.is_initialized():  # gloo is slow on few cores, and MPI shows the same of many ranks.
        return
    gradients_through_blocks()
    clipping_has_the_serial_result()
    one_rank_may_work_alone()
    if WORLD.size == 1:
        return
    plain_tensors_that_differ_raise()
    a_share_of_a_gradient_raises()
    errors_in_one_block_reach_every_rank()
    the_users_messages_never_meet_ours()
    our_group_has_the_users_time_limit()
    with pytest.MonkeyPatch.context() as patch:
        a_weight_is_read_again_and_a_constant_after_a_write(patch)
        ranks_share_no_gpu_unawares(patch)
