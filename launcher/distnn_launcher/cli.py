"""The `distnn` command."""

import sys

import click

from distnn_launcher.job import run_job


@click.group()
@click.version_option(package_name="distnn")
def main() -> None:
    """Start distributed training jobs."""


@main.command(context_settings={"allow_interspersed_args": False})
@click.option("-n", "ranks", type=click.IntRange(min=1), default=1, show_default=True, help="Number of ranks.")
@click.argument("script", type=click.Path(exists=True))
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def launch(ranks: int, script: str, arguments: tuple[str, ...]) -> None:
    """Run SCRIPT with ARGUMENTS once for each rank, sharing out the cores. If one rank fails, all are ended."""
    sys.exit(run_job([sys.executable, "-u", script, *arguments], ranks))
