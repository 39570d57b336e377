"""Matching the tasks and labels that a table spells to known tasks and classes."""

from collections import Counter
from collections.abc import Iterable, Sequence

from fedslide.client.cohorts.slide import Slide
from fedslide.common.questions.table import SUBTYPE
from fedslide.common.runtime import limits
from fedslide.common.runtime.errors import InputError, refuse, suggest
from fedslide.common.tasks.task import Subtype, Task, find_task, plain

UNNAMED_TASK = "task"


def resolve_labels(slides: Sequence[Slide], tasks: Sequence[Task]) -> list[Slide]:
    """The slides with their tasks' and classes' short names. A slide without a task takes its label's."""
    questions = {task.name: SUBTYPE.of(task) for task in tasks}
    named = {name: find_task(tasks, name) for name in {slide.task for slide in slides}}
    resolved, problems = [], []
    for slide in slides:
        task = named[slide.task]
        if slide.task and task is None:
            problems.append(f"{slide.place}: unknown task {slide.task!r}. {suggest(slide.task, questions)}")
            continue
        candidates = [task] if task else tasks
        matches = [task.name for task in candidates if questions[task.name].read(slide.label)]
        if len(matches) == 1:
            resolved.append(slide.replace(task=matches[0], label=questions[matches[0]].read(slide.label)))
        elif matches:
            problems.append(
                f"{slide.place}: label {slide.label!r} fits {' and '.join(matches)}. Name one in a task column."
            )
        else:
            remedy = suggest(slide.label, (label for task in candidates for label in task.classes))
            problems.append(f"{slide.place}: unknown label {slide.label!r}. {remedy}")
    refuse(problems)
    return resolved


def infer_tasks(slides: Sequence[Slide]) -> list[Task]:
    """Tasks as a table spells them, in order of first appearance."""
    tasks = []
    if (count := len({(plain(slide.task), plain(slide.label)) for slide in slides})) > limits.CLASSES:
        raise InputError(
            f"The table has {count:,} classes, and the limit is {limits.CLASSES:,}. Check its label column."
        )
    for name in usual_spellings(slide.task or UNNAMED_TASK for slide in slides).values():
        labels = usual_spellings(slide.label for slide in slides if plain(slide.task or UNNAMED_TASK) == plain(name))
        classes = {label: Subtype() for label in sorted(labels.values(), key=lambda label: plain(label).upper())}
        tasks.append(Task.from_user({"name": name, "classes": classes}, slides[0].place))
    return tasks


def usual_spellings(words: Iterable[str]) -> dict[str, str]:
    """The commonest way that each word is written, by its plain form."""
    counts = Counter(words)
    usual: dict[str, str] = {}
    for word, count in counts.items():
        if count > counts[usual.setdefault(plain(word), word)]:
            usual[plain(word)] = word
    return usual
