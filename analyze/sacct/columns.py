"""The sacct columns that keepstep knows, by their names in lower case."""

# What a live query asks for, where that version of sacct has it.
WANTED = (
    "JobID",
    "JobIDRaw",
    "Cluster",
    "State",
    "ExitCode",
    "Submit",
    "Start",
    "End",
    "ElapsedRaw",
    "TimelimitRaw",
    "NNodes",
    "NodeList",
    "AllocTRES",
    "FailedNode",
    "JobName",
    "Comment",
)
USED = (*(name.lower() for name in WANTED), "elapsed", "timelimit", "allocnodes")

# sacct prints these raw, so they may hold the delimiter or a newline.
FREE_TEXT = frozenset(
    {
        "admincomment",
        "comment",
        "constraints",
        "container",
        "extra",
        "jobname",
        "stderr",
        "stdin",
        "stdout",
        "submitline",
        "systemcomment",
        "wckey",
        "workdir",
    }
)

# 7, 27_2, 81_[0-99%4] or 29+1, then perhaps a step. sacct cuts a long list of tasks short.
JOB_ID = r"[0-9]+(?:_[0-9]+|_\[[0-9,:%-]+(?:\.\.\.)?\]?|\+[0-9]+)?(?:\.[A-Za-z0-9_+]+)?"
STATE = r"[A-Z][A-Z_]+\+?(?: by -?[0-9]+\+?)?"
_INSTANT = r"(?:[0-9][0-9T :+Z.-]*|Unknown|None)?"

# These anchor a record whose free text has shifted its fields.
SHAPES = {
    "jobid": JOB_ID,
    "jobidraw": JOB_ID,
    "state": STATE,
    "exitcode": r"(?:[0-9]+:[0-9]+)?",
    "submit": _INSTANT,
    "start": _INSTANT,
    "end": _INSTANT,
    "elapsed": r"[0-9:.-]*|INVALID",
    "elapsedraw": r"[0-9]*",
    "nnodes": r"[0-9.]*K?",
    "alloctres": r"(?:\S+=\S+)?",
}

ADVICE = (
    "sacct --parsable2 --duplicates --format="
    "JobID,JobName,State,ExitCode,Submit,Start,End,ElapsedRaw,NNodes,AllocTRES,Comment"
)
