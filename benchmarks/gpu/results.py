"""What bench-gpu.json holds, and its tables.

    {"machine": {...}, "tiny": false, "parts": {"placement": {"state": "done", "seconds": 90, "rows": [...]}, ...}}

A row describes its case, and holds each contender's `figures`, the `target` and whether it was `met`.
"""

from benchmarks.report import duration, ratio, table
from benchmarks.timing import against

FILE = "bench-gpu.json"
PARTS = ("placement", "step-single", "step-ddp", "step-fsdp", "files", "sweep")
LIMIT = "pinned copy"
PLACEMENT_TARGET, STEP_TARGET = 1.25, 1.02
_COLUMNS = ("plain .to()", "accelerate", "shardwright", "first call", "prepare()")


def judged(samples, baseline, target):
    """The measured half of a row."""
    figures = against(samples, baseline)
    met = figures["shardwright"]["ratio"]["median"] <= target
    return {"rounds": len(samples[baseline]), "figures": figures, "target": target, "met": met}


def unfinished(results):
    return [part for part in PARTS if results["parts"].get(part, {}).get("state") != "done"]


def tables(results):
    """The figures as Markdown. A table without rows is left out."""

    def rows(*parts):
        return [row for part in parts for row in results["parts"].get(part, {}).get("rows", [])]

    found = [
        (("placement", LIMIT, *_COLUMNS, "target"), [*map(_placement, rows("placement", "files"))]),
        (
            ("step", "hand-written", "shardwright", "target"),
            [*map(_step, rows("step-single", "step-ddp", "step-fsdp"))],
        ),
        (("sweep", "the settings in use", "", "the fastest", "", "no threads, at best"), [*map(_sweep, rows("sweep"))]),
    ]
    return "\n".join(table(head, body) for head, body in found if body)


def _case(row):
    share = f", 1/{row['ranks']} of it" if row["ranks"] > 1 else ""
    return f"{row['shape']}, {row['dtypes']} from {row['source']}{share}"


def _verdict(row):
    return f"≤ {row['target']:g}, " + ("met" if row["met"] else "**not met**")


def _placement(row):
    figures = row["figures"]
    limit = figures[LIMIT]["seconds"]["median"]
    cells = {name: ratio(found) for name, found in figures.items()} | dict.fromkeys(row["failed"], "failed")
    speed = f"{duration(limit)}, {row['bytes'] / limit / 1e9:.1f} GB/s"
    return _case(row), speed, *(cells.get(name, "") for name in _COLUMNS), _verdict(row)


def _step(row):
    figures = row["figures"]
    label = f"{row['shape']}, {row['precision']}, {row['engine']} on {row['ranks']}"
    ours = "{median:.3f}× ({low:.3f}–{high:.3f})".format(**figures["shardwright"]["ratio"])
    return label, duration(figures["hand-written"]["seconds"]["median"]), ours, _verdict(row)


def _sweep(row):
    def named(settings):
        way = (", read" if settings["read_files"] else ", mapped") if row["source"] == "files" else ""
        return f"{settings['threads']} threads, {settings['buffer_bytes'] / 2**20:g} MiB{way}"

    ranked = sorted(row["grid"], key=lambda point: point["ratio"]["median"])
    used = next((ratio(point) for point in ranked if named(point) == named(row["settings"])), "")
    alone = next(point for point in ranked if not point["threads"])
    return _case(row), named(row["settings"]), used, named(ranked[0]), ratio(ranked[0]), ratio(alone)
