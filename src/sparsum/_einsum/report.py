"""A program's figures, and its description for people."""

from decimal import Decimal

from sparsum._einsum.equation import distinct
from sparsum._einsum.estimates import volume
from sparsum._einsum.program import Program
from sparsum._einsum.steps import Step, flop_count


def step_equation(step: Step) -> str:
    return f"{','.join(node.labels for node in step.nodes)}->{step.result.labels}"


def step_size(program: Program, step: Step) -> int:
    return max(round(step.result.entries) * volume(step.result.dense, program.equation.sizes), round(step.buffer))


def flops(program: Program) -> int:
    return sum(round(step.flops) for _, step in program.steps)


def largest_intermediate(program: Program) -> int:
    return max((step_size(program, step) for _, step in program.steps), default=0)


def _number(count: float) -> str:
    # Naive counts pass the range of a float.
    return f"{round(count):,}" if count < 10**15 else f"{Decimal(count):.3e}"


def _scaling(step: Step) -> int:
    return len(distinct("".join(node.labels for node in step.nodes)))


def _form(step: Step) -> str:
    """A dense step as the matrices that its kernel sees."""
    if (pairing := step.pairing) is None:
        return step.kernel
    batch, rows, summed, columns = (
        f"({labels})" if len(labels) > 1 else labels
        for labels in (pairing.batch, pairing.rows, pairing.summed, pairing.columns)
    )
    kernel = f"{'batched ' * bool(batch)}GEMM{' in tiles' * (pairing.lanes is not None)}"
    return f"{kernel} {batch}{rows}{summed},{batch}{summed}{columns}->{batch}{rows}{columns}"


def _copies(step: Step) -> str:
    copied = [f"of {labels}" for labels in step.pairing.copied] if step.pairing else []
    return (
        ", ".join(copied + [f"{_number(step.buffer)} gathered elements"] * (step.kernel == "gather and GEMM")) or "none"
    )


def describe(program: Program) -> str:
    equation, steps = program.equation, [step for _, step in program.steps]
    labels, planned = "".join(equation.sizes), flops(program)
    naive = flop_count(volume(labels, equation.sizes), len(equation.inputs), len(labels) > len(equation.output))
    summary = {
        "Contraction": f"{equation} ({'sparse' if program.is_sparse else 'dense'} result)",
        "Naive scaling": len(labels),
        "Planned scaling": max(map(_scaling, steps), default=0),
        "Naive FLOPs": _number(naive),
        "Planned FLOPs": _number(planned),
        "Speed-up": f"{Decimal(naive) / max(1, planned):.4g}",
        "Largest intermediate": f"{_number(largest_intermediate(program))} elements",
    }
    rows = [("step", "equation", "kernel", "FLOPs", "elements", "copy")] + [
        (
            str(n),
            step_equation(step),
            _form(step),
            _number(step.flops),
            _number(step_size(program, step)),
            _copies(step),
        )
        for n, step in enumerate(steps, 1)
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return "\n".join([*(f"{name + ':':<22}{value}" for name, value in summary.items()), "", *table])
