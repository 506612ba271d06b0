"""`warpsmith doctor`."""

from collections.abc import Iterable
from typing import Annotated

import typer

from warpsmith.cli.options import Device

_COLOURS = {"ok": "green", "note": "yellow", "fault": "red"}


def doctor(
    device: Device = None,
    check: Annotated[bool, typer.Option("--check", help="Also compare every kernel with its reference.")] = False,
) -> None:
    """Check the GPU, its driver, NVRTC or hiprtc and the kernel cache, and say what to do about anything missing."""
    from warpsmith.jit import gpu_for, health, resolve_device

    place = resolve_device(device)
    sound = _report(health.examine(place))
    if check and sound:
        from warpsmith.ops.doctor import examine

        sound = _report(examine(gpu_for(place), place))
    if not sound:
        raise typer.Exit(1)


def _report(findings: Iterable[tuple[str, str, str]]) -> bool:
    """Prints each finding as it comes, and returns whether none was a fault."""
    sound = True
    for subject, verdict, text in findings:
        typer.echo(f"{subject:8} {typer.style(f'{verdict:6}', fg=_COLOURS[verdict])} {text}")
        sound &= verdict != "fault"
    return sound
