"""`warpsmith doctor`."""

import typer

from warpsmith.cli.options import Device

_COLOURS = {"ok": "green", "note": "yellow", "fault": "red"}


def doctor(
    device: Device = None,
) -> None:
    """Check the GPU, its driver, NVRTC or hiprtc and the kernel cache, and say what to do about anything missing."""
    from warpsmith.jit import health, resolve_device

    findings = list(health.examine(resolve_device(device)))
    for subject, verdict, text in findings:
        typer.echo(f"{subject:8} {typer.style(f'{verdict:6}', fg=_COLOURS[verdict])} {text}")
    if any(finding.verdict == "fault" for finding in findings):
        raise typer.Exit(1)
