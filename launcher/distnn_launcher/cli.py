"""The `distnn` command."""

import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import click

from distnn_launcher import protocol
from distnn_launcher.cores import usable_cores
from distnn_launcher.hosts import parse_hosts
from distnn_launcher.job import run_job
from distnn_launcher.plan import Plan

_COUNT, _INDEX = click.IntRange(min=1), click.IntRange(min=0)


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="distnn")
def main() -> None:
    """Start distributed training jobs."""


def _ranks(context: click.Context, parameter: click.Parameter, given: Any) -> int:
    return usable_cores() if given in ("auto", "cpu") else _COUNT.convert(given, parameter, context)


@main.command(
    context_settings={
        "allow_interspersed_args": False,
        "show_default": True,
        "token_normalize_func": lambda option: option.replace("_", "-"),  # torchrun takes both spellings
    }
)
@click.option(
    "-n", "--nproc-per-node", "ranks", default="1", callback=_ranks, metavar="N", help="Ranks on each host, or 'auto'."
)
@click.option("--backend", type=click.Choice(["zmq", "gloo", "mpi"]), default="zmq", help="'gloo' means 'zmq'.")
@click.option("-m", "--module", "is_module", is_flag=True, help="SCRIPT is a module, as for `python -m`.")
@click.option(
    "--timeout",
    type=click.FloatRange(0, 1e9, min_open=True),
    default=protocol.DEFAULT_TIMEOUT,
    envvar=protocol.TIMEOUT,
    metavar="SECONDS",
    help="How long a rank may give no sign of life. A busy rank does give one.",
)
@click.option(
    "--grace-period",
    type=click.FloatRange(0, 1e9),
    default=protocol.DEFAULT_GRACE_PERIOD,
    envvar=protocol.GRACE_PERIOD,
    metavar="SECONDS",
    help="How long the ranks get after SIGTERM, to save a checkpoint.",
)
@click.option("--max-restarts", type=_INDEX, default=0, help="How often to start all ranks again after a failure.")
@click.option("--log-dir", type=click.Path(file_okay=False, path_type=Path), help="Also write rankN.log files here.")
@click.option(
    "--tag",
    type=click.Choice(["others", "all", "none"]),
    default="others",
    help="Whose lines start with their rank; 'others' is all but rank 0.",
)
@click.option("--nnodes", type=_COUNT, default=1, help="Hosts, each of which runs this command.")
@click.option("--node-rank", type=_INDEX, help="This host's number, from 0.")
@click.option("--master-addr", metavar="HOST", help="The address of host 0.")
@click.option("--master-port", type=click.IntRange(1, 65535), help=f"Its port; {protocol.DEFAULT_PORT} with --nnodes.")
@click.option("--hosts", metavar="LIST|FILE", help="Start ranks on these hosts through mpiexec: a,b or a:4,b:2.")
@click.option("--standalone", is_flag=True, hidden=True, expose_value=False)
@click.argument("script")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def launch(
    script: str, arguments: tuple[str, ...], is_module: bool, hosts: str | None, node_rank: int | None, **options: Any
) -> None:
    """Run SCRIPT with ARGUMENTS once for each rank, sharing out the cores.

    If one rank fails, all are ended, and the last thing printed is the cause.
    """
    if not is_module and not os.path.exists(script):
        raise click.BadParameter(f"there is no file {script}. For a module, use -m.", param_hint="SCRIPT")
    plan = Plan([sys.executable, "-u", *["-m"] * is_module, script, *arguments], node_rank=node_rank or 0, **options)
    if plan.nnodes > 1 and (hosts or plan.backend == "mpi"):
        raise click.UsageError("mpiexec starts all hosts from one command: use --hosts without --nnodes")
    if plan.nnodes > 1 and (node_rank is None or not plan.master_addr):
        raise click.UsageError("--nnodes needs --node-rank, and --master-addr with the address of host 0")
    if plan.node_rank >= plan.nnodes:
        raise click.UsageError(f"--node-rank is {node_rank}, but must be less than --nnodes, which is {plan.nnodes}")
    try:
        plan.hosts = {} if hosts is None else parse_hosts(hosts, plan.ranks)
    except (OSError, ValueError) as error:
        raise click.BadParameter(str(error), param_hint="--hosts") from None
    try:
        if plan.log_dir:
            plan.log_dir.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise click.BadParameter(str(error), param_hint="--log-dir") from None
    sys.exit(run_job(plan))


@main.command()
def doctor() -> None:
    """Report the CPU, threads, MPI, GPUs and kernel cache, and try an all-reduce between two ranks."""
    sys.exit(subprocess.call([sys.executable, "-m", "distnn.distributed.doctor"]))
