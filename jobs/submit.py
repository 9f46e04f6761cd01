"""`keepstep submit`: what must hold before a job is worth queueing, and the submission itself."""

import os
import shutil

from keepstep.ckpt import journal
from keepstep.ckpt.narration import say, warn
from keepstep.config.site import Site
from keepstep.errors import InputError, RunError
from keepstep.events.types import Outcome
from keepstep.jobs import render, slurm
from keepstep.jobs.render import Request
from keepstep.jobs.supervise import refuse_live_run
from keepstep.units import parse_duration


def preview(request: Request, site: Site) -> str:
    """Touches nothing, and only warns of what a submission would be refused for."""
    script = render.render(request, site, folder_exists=request.run.is_dir())
    for remark in (*_lacks(request, site), *_cautions(request, site)):
        warn(remark)
    return script


def submit(request: Request, site: Site) -> str | None:
    """The job's id, or None if the run is finished."""
    run, script = request.run, render.render(request, site, folder_exists=True)
    if lacks := _lacks(request, site):
        raise InputError(lacks[0])
    finished = journal.read_head(run).record.outcome is Outcome.FINISHED
    if finished and "--extend" not in request.options:
        say(f"{run} is finished; to train on from its last checkpoint, pass --extend")
        return None
    for job in slurm.queued():
        if job.name == render.job_name(run) and job.state != "COMPLETING":
            raise RunError(f"{run} has job {job.id} already ({job.state}). `keepstep stop` ends it")
    refuse_live_run(run)
    for caution in _cautions(request, site):
        warn(caution)
    run.mkdir(parents=True, exist_ok=True)
    path = run / "job.sbatch"
    path.write_bytes(os.fsencode(script))
    job_id = slurm.submit(str(path), env=_environment(request))
    say(f"submitted job {job_id}; its output goes to {run}/slurm-{job_id}.out")
    return job_id


def _environment(request: Request) -> dict[str, str]:
    """sbatch lets its variables override the script. They may override the site, but no flag."""
    flags = {
        "ACCOUNT": request.account,
        "PARTITION": request.partition,
        "QOS": request.qos,
        "TIMELIMIT": request.time_s,
        "GPUS_PER_NODE": request.gpus_per_node,
    }
    ours = ["JOB_NAME", "OUTPUT", "ERROR", "OPEN_MODE", "WAIT"]
    ours += ["REQUEUE", "NO_REQUEUE", "NO_KILL", "SIGNAL"]
    env = slurm.outside_job(os.environ)
    for name in (*ours, *(name for name, value in flags.items() if value is not None)):
        env.pop(f"SBATCH_{name}", None)
    return env


def _lacks(request: Request, site: Site) -> list[str]:
    lacks = []
    if request.run.exists() and not request.run.is_dir():
        lacks.append(f"--dir {request.run} is a file, and must be a folder")
    account = request.account or site.sbatch.account or os.environ.get("SBATCH_ACCOUNT")
    if site.sbatch.needs_account and not account:
        lacks.append("this site needs an account: pass --account")
    # A site's own set-up lines or container may yet provide the program.
    if not (site.job.setup or site.job.container or shutil.which(request.command[0])):
        lacks.append(f"cannot run {request.command[0]!r}: it is not an executable file or on PATH")
    return lacks


def _cautions(request: Request, site: Site) -> list[str]:
    cautions = []
    args = " ".join((*site.sbatch.args, *request.sbatch_args))
    if not (request.mpi or request.gpus_per_node or site.sbatch.gpus_per_node or "gpu" in args):
        cautions.append("the job asks for no GPUs; --gpus-per-node does")
    grace = render.rules_of(request, site).grace
    if grace is not None and parse_duration(str(grace)) == 0:
        cautions.append("preemption here gives no warning, so it costs the steps since a save")
    if days := site.storage.purge_days:
        cautions.append(f"this site purges scratch files after {days} days; copy out what you keep")
    return cautions
