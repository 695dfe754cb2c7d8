"""Fits a Gaussian Markov random field to noisy pictures of it, by its exact likelihood: `python examples/gmrf.py`."""

import torch

import sparsum as ss

SIDE, PICTURES = 40, 8
TRUE = {"reach": 4.0, "stiffness": 2.0, "noise": 0.3}

line = ss.diags([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(SIDE, SIDE), dtype=torch.float64)
along, identity = ss.eye(SIDE, dtype=torch.float64), ss.eye(SIDE * SIDE, dtype=torch.float64)
laplacian = torch.kron(line, along) + torch.kron(along, line)


def factored(reach, stiffness, noise):
    """The field's precision matrix before and after it is seen. All share one pattern, which is analysed once."""
    prior = stiffness * (laplacian + identity / reach**2)
    return ss.linalg.cholesky(prior), ss.linalg.cholesky(prior + identity / noise**2)


torch.manual_seed(0)
white = torch.randn(2, SIDE * SIDE, PICTURES, dtype=torch.float64)
fields = factored(**TRUE)[0].correlate(white[0])
seen = fields + TRUE["noise"] * white[1]

logarithms = torch.zeros(len(TRUE), dtype=torch.float64, requires_grad=True)
optimizer = torch.optim.LBFGS([logarithms], max_iter=40, line_search_fn="strong_wolfe")


def negative_log_likelihood():
    """For each pixel, up to a constant, with the field integrated out."""
    optimizer.zero_grad()
    reach, stiffness, noise = logarithms.exp()
    prior, posterior = factored(reach, stiffness, noise)
    misfit = seen * (seen - posterior.solve(seen / noise**2)) / noise**2
    loss = (misfit.mean() + (posterior.logdet() - prior.logdet()) / len(seen)) / 2 + noise.log()
    loss.backward()
    return loss


optimizer.step(negative_log_likelihood)
fitted = dict(zip(TRUE, logarithms.exp().tolist(), strict=True))
for name, value in fitted.items():
    print(f"{name}: {value:.2f} (true {TRUE[name]})")

posterior = factored(**fitted)[1]
means, deviations = posterior.solve(seen / fitted["noise"] ** 2), posterior.selected_inverse().diagonal().sqrt()
is_inside = (fields - means).abs() < 1.96 * deviations[:, None]
print(f"95% intervals hold {100 * is_inside.double().mean():.1f}% of the true field")
