"""A program as plain data, and how a seed draws one."""

import random
from dataclasses import dataclass, replace

from harness import ALL
from programs.habits import HABITS


@dataclass(frozen=True)
class Program:
    seed: int
    engines: tuple[str, str]  # before the save, and after the resume
    habits: dict  # name → value
    batches: int  # in an epoch
    save_after: int | None  # batches; the save comes at the first chance from there on

    @property
    def epochs(self):
        return 3 if "plateau" in self.habits else 2

    @property
    def ranks(self):
        return tuple(1 if engine == "single" else 2 for engine in self.engines)

    def happens(self, name, index):
        """Whether the habit strikes at this batch of an epoch."""
        return name in self.habits and self.habits[name] % self.batches == index

    def may_be_refused(self, engine):
        return any(HABITS[name].may_refuse(self.habits, engine) for name in self.habits)

    def is_valid(self):
        habits = [HABITS[name] for name in self.habits]
        groups = [habit.group for habit in habits if habit.group]
        present = {*self.habits, *groups}
        return len(groups) == len(set(groups)) and all(
            present.issuperset(habit.needs)
            and present.isdisjoint(habit.excludes)
            and set(self.engines).issubset(habit.engines)
            for habit in habits
        )

    def simpler(self):
        """The valid programs that have one thing less."""
        programs = [replace(self, habits={k: v for k, v in self.habits.items() if k != name}) for name in self.habits]
        if self.engines[0] != self.engines[1]:
            programs = [replace(self, engines=(engine, engine)) for engine in self.engines] + programs
        elif self.save_after is not None:
            programs.insert(0, replace(self, save_after=None))
        return [program for program in programs if program.is_valid()]

    def __str__(self):
        lines = [f"trains on {self.engines[0]} for {self.epochs} epochs of {self.batches} batches"]
        lines += [HABITS[name].words.format(value) for name, value in self.habits.items()]
        if self.save_after is not None:
            lines.append(f"saves after {self.save_after} or more batches, and resumes on {self.engines[1]}")
        return "; ".join(lines)


def draw(seed):
    """Engines take turns. Each habit has a random stream of its own, so a new one changes few of the old programs."""
    rng = random.Random(seed)
    first = ALL[seed % len(ALL)]
    engines = (first, rng.choice(ALL) if rng.random() < 0.3 else first)
    batches = rng.randint(3, 5)
    program = Program(seed=seed, engines=engines, habits={}, batches=batches, save_after=rng.randint(2, batches + 1))
    # A refusal ends a program before its other habits are tried, so most programs give no ground for one.
    risks_refusal = rng.random() < 0.3

    streams = {name: random.Random(f"{seed} {name}") for name in HABITS}
    values = {name: streams[name].choice(habit.values) for name, habit in HABITS.items()}
    chosen = [name for name, habit in HABITS.items() if streams[name].random() < habit.chance]
    for name in sorted(chosen, key=lambda name: streams[name].random()):
        names = {*program.habits, name, *HABITS[name].needs}
        larger = replace(program, habits={key: value for key, value in values.items() if key in names})
        if larger.is_valid() and (risks_refusal or not any(map(larger.may_be_refused, engines))):
            program = larger
    return program
