"""One stage under noise, from its committed list of batches to a release."""

from collections.abc import Callable

from fedslide.server.exchange.messenger import Messenger
from fedslide.server.history.records import report
from fedslide.server.history.tensors import Checkpoint, Journalled
from fedslide.server.stages.noised.calibrate import calibrate
from fedslide.server.stages.noised.fit import NoisedStageFitting
from fedslide.server.stages.noised.totals import ImpossibleTotalsError
from fedslide.server.stages.plan import StagePlan


def run_noised_stage(plan: StagePlan, messenger: Messenger, on_round: Callable[[int], None]) -> list[str]:
    """Gives the reasons why the candidate was held back, or none if it is released."""
    store, number = plan.store, plan.stage.number
    if plan.previous and not plan.stage.batches:  # What was withdrawn came last, and publishing again is free.
        with plan.saving():
            if checkpoint := store.get(Checkpoint, plan.previous.release):
                store.put(checkpoint, number)
            plan.publish(plan.previous.replace(release=number), plan.notes[0].scores)
        return []
    fitting = NoisedStageFitting(plan, messenger, on_round)
    try:
        found = calibrate(fitting, fitting.candidate())
    except ImpossibleTotalsError:
        return ["its totals were impossible again and again, though no site's own part was"]
    if found.regressions:
        return found.regressions
    with plan.saving():
        for record in filter(None, (found.sums, fitting.checkpoint)):
            store.put(record, number)
        for key in store.keys(Journalled):
            store.delete(Journalled, str(key))
        plan.publish(found.model, found.scores, fitting.warning)
        report(store, warning="")
    return []
