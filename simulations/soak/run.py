"""Teaching a federation its tasks through the faults, and checking what comes out."""

import random
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from fedslide.client.cohorts.bag_files import read_bag
from fedslide.client.cohorts.cache import Cache
from fedslide.client.cohorts.checking import check_bags
from fedslide.client.cohorts.cohort import Cohort
from fedslide.client.daemon.folder import SiteFolder
from fedslide.client.daemon.intake import add_cohort
from fedslide.client.privacy.audit import read_audit
from fedslide.client.privacy.standing import epsilon_spent
from fedslide.common.daemon.state_folder import open_store
from fedslide.common.daemon.supervisor import free_port
from fedslide.common.heads.linear import ROUNDS
from fedslide.common.methods.table import METHODS
from fedslide.common.model import Model
from fedslide.common.privacy.accountant import DEFAULT_EPSILON
from fedslide.common.release.scorer import Scorer
from fedslide.common.storage.files import make_folder
from fedslide.common.sums.batches import Policy
from fedslide.common.tasks.task import Task
from fedslide.server.daemon import folder as lead
from fedslide.server.daemon.releases import export
from fedslide.server.history.records import Activity, Federation, ReleaseNote, open_stage
from fedslide.server.stages.noised.network import NETWORK_ROUNDS
from fedslide.simulations.federations.local import LocalFederation
from fedslide.simulations.federations.loopback import Loopback, wait_for
from fedslide.simulations.soak.faults import COORDINATOR, Fault, inflict, restart_as_systemd_would
from fedslide.simulations.soak.relay import Relay
from fedslide.simulations.synthetic.cohorts import Shape, generate_cohort

FEATURES, PATIENCE = "synthetic", 160


def soak(
    root: Path,
    sites: Sequence[str],
    tasks: Sequence[Task],
    rounds: int,
    faults: Sequence[Fault],
    tell: Callable[[str], None],
    noise: bool,
) -> list[str]:
    """Gives all that is wrong at the end. The faults are spread evenly over the stages' steps."""
    cohort = generate_cohort(make_folder(root / "cohort"), tasks, Shape(sites, patients=20, regions=(3, 9), width=32))
    options = ("--features-from", FEATURES, "--gather", 0, "--patience", PATIENCE, "--set", f"rounds={rounds}")
    steps = ROUNDS + NETWORK_ROUNDS if noise else rounds
    listen, rng, left = free_port(), random.Random(0), list(faults)
    with Loopback(root, *options) as net, Relay(net.port, listen) as relay:
        net.run_options[COORDINATOR] = "--listen", f"127.0.0.1:{listen}"
        folders, store = (
            [SiteFolder(net.join(site, noise=noise)) for site in sites],
            open_store(net.folder, COORDINATOR),
        )
        for folder in folders:
            for task in tasks:
                add_cohort(folder, task.name, _own_rows(cohort, folder.path.name), FEATURES)
        net.start(COORDINATOR, *sites)
        # From here on every site is known, so a stage waits for any that is away.
        wait_for(lambda: len((store.get(Activity) or Activity()).waiting) == len(sites) * len(tasks))

        for done, task in enumerate(tasks):
            lead.add_task(net.folder, task.name)

            def is_delivered(done: int = done) -> bool:
                restart_as_systemd_would(net)
                released = store.last(ReleaseNote) > done
                finished = store.require(Activity).round if open_stage(store) else 0
                step = done + (steps + 1 if released else finished) / (steps + 2)
                if left and (len(faults) - len(left)) / len(faults) <= step / len(tasks):
                    time.sleep(rng.uniform(0, 0.5))
                    tell(f"Fault {len(faults) - len(left) + 1}, at step {step:.2f}. {left[0]}")
                    inflict(left.pop(0), net, relay)
                    return False
                is_last = done + 1 == len(tasks)
                if is_last and released and left:
                    inflict(left.pop(0), net, relay)
                return all(f.registry.progress().release > done for f in folders) and not (is_last and left)

            wait_for(is_delivered, 3600)
    return _faults_in(net.folder, folders, _undisturbed(cohort, tasks, store.require(Federation), noise))


def _own_rows(cohort: Path, site: str) -> Path:
    folder = make_folder(cohort.with_name(f"cohort-{site}"))
    header, *rows = (cohort / "labels.csv").read_text().splitlines()
    (folder / "labels.csv").write_text("\n".join([header, *(row for row in rows if row.endswith(f",{site}"))]))
    if not (folder / "features").exists():
        (folder / "features").symlink_to(cohort / "features")
    return folder


def _undisturbed(folder: Path, tasks: Sequence[Task], federation: Federation, noise: bool) -> Model:
    """The same apps in one process."""
    cohort = Cohort(folder)
    slides = cohort.with_files(cohort.slides("site"))
    calm = LocalFederation(
        federation,
        METHODS[federation.method],
        tasks,
        Policy(),
        torch.device("cpu"),
        Cache(),
        DEFAULT_EPSILON if noise else None,
    )
    for task in tasks:
        calm.add([slide for slide in slides if slide.task == task.name], check_bags(slides[:1], FEATURES))
        model = calm.settle()
    assert model is not None
    return model


def _faults_in(coordinator: Path, sites: Sequence[SiteFolder], expected: Model) -> list[str]:
    models = []
    for number in range(1, open_store(coordinator, COORDINATOR).last(ReleaseNote) + 1):
        export(coordinator, path := coordinator.with_name(f"release{number}.safetensors"), number)
        models.append(Model.load(path))
    last = models[-1]
    checks = {
        "a batch was lost or counted twice": last.batches == expected.batches
        and all(len(slides := site.registry.batched()) == len(set(slides)) == len(_bags_of(site)) for site in sites),
        "a site missed a deadline": len(models) == expected.release,
        "a site holds another model": all(
            s.store.require(Model, last.release).to_bytes() == last.to_bytes() for s in sites
        ),
        "a site's audit record is broken": not any(read_audit(site.store).fault for site in sites),
    }
    if expected.privacy:  # Real noise is never the same twice.
        kinds = {entry.kind for site in sites for entry in read_audit(site.store).entries}
        checks |= {
            "a budget was overspent": all(0 < epsilon_spent(s.store, s.key) <= DEFAULT_EPSILON for s in sites),
            "a sum left without noise": last.privacy == expected.privacy
            and all(kind == "Announcement" or kind.endswith("noised") for kind in kinds),
        }
    else:
        bags = [read_bag(path).bag for path in _bags_of(sites[0])]
        scorers = (Scorer(model, torch.device("cpu")) for model in (last, expected))
        pairs = zip(*(scorer.scores(scorer.describe(bags)) for scorer in scorers), strict=True)
        checks["the last model differs from the undisturbed one"] = all(
            getattr(last, part) == getattr(expected, part) for part in ("patients", "fusion", "thresholds")
        ) and all((one - other).abs().max() <= 1e-4 * other.abs().max() for one, other in pairs)
    return [fault for fault, holds in checks.items() if not holds]


def _bags_of(site: SiteFolder) -> list[Path]:
    return sorted(site.path.glob("bags/*"))
