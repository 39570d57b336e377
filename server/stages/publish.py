"""One stage, from its committed list of batches to a release. Each step is stored, so a stage resumes."""

from collections.abc import Callable

from fedslide.server.exchange.messenger import Messenger
from fedslide.server.history.records import UsualDistance
from fedslide.server.history.tensors import References
from fedslide.server.stages.calibrate import calibrate
from fedslide.server.stages.collect import Collector
from fedslide.server.stages.fit import StageFitting
from fedslide.server.stages.plan import StagePlan


def run_stage(plan: StagePlan, messenger: Messenger, on_round: Callable[[int], None]) -> list[str]:
    """Gives the reasons why the candidate was held back, or none if it is released."""
    stage, store, collector = plan.stage, plan.store, Collector(plan, messenger)
    fitting = StageFitting(collector, on_round)
    found = calibrate(collector, fitting.candidate())
    if found.regressions:
        return found.regressions
    with plan.saving():
        for name, means in (fitting.references | found.references).items():
            store.put(References(means=means, release=stage.number), str(name))
        for name, distance in found.usual_distances.items():
            store.put(UsualDistance(value=distance, release=stage.number), str(name))
        plan.publish(found.model, found.scores)
    return []
