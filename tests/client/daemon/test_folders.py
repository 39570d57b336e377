"""The commands that need no daemon."""

import tomllib
from importlib import import_module
from pathlib import Path

import pytest

import fedslide
from fedslide import InputError
from fedslide.client.batches.withheld import withheld
from fedslide.client.cohorts.bag_files import read_bag
from fedslide.client.daemon import folder as site_folder
from fedslide.client.daemon.extractor import extract_intake
from fedslide.client.daemon.folder import SiteFolder
from fedslide.client.daemon.intake import add_cohort, drop_task
from fedslide.common.daemon.state_folder import open_store
from fedslide.common.daemon.supervisor import free_port
from fedslide.common.encoders.feature_spec import Origin
from fedslide.common.exchange.joining import Catalogue
from fedslide.server.daemon import folder as coordinator
from fedslide.server.daemon import releases
from fedslide.server.daemon.certificates import make_certificates
from fedslide.server.daemon.status import read_status
from fedslide.server.history.records import Timing
from helpers import LUNG, new_federation, read_csv, run_command, teach, write_csv
from slides import blob_slide

TOY = Origin(encoder="toy")


@pytest.fixture
def lead(tmp_path):
    coordinator.create(tmp_path / "lead", f"127.0.0.1:{free_port()}", TOY, method="statistics")
    return tmp_path / "lead"


def request(lead, name, folder=None):
    site_folder.create(lead.parent / (folder or name), lead / "invitation.toml", name)
    return lead.parent / (folder or name) / "request.toml"


@pytest.fixture
def site(lead):
    return SiteFolder(request(lead, "North").parent)


def test_init_never_overwrites_and_leaves_nothing_when_refused(lead, tmp_path):
    with pytest.raises(InputError, match="not empty"):
        coordinator.create(lead, "127.0.0.1:1", TOY)
    with pytest.raises(InputError, match="HOST:PORT"):
        coordinator.create(tmp_path / "new", "https://example", TOY)
    with pytest.raises(InputError, match="site's name"):
        request(lead, "a/b", "new")
    assert not (tmp_path / "new").exists()
    with pytest.raises(InputError, match="not a site's folder"):
        SiteFolder(lead)


def test_an_institutions_own_certificate(tmp_path):
    files = tuple(tmp_path / name for name in ("authority", "certificate", "key"))
    for path, content in zip(files, make_certificates("fed.example.org"), strict=True):
        path.write_bytes(content)
    with pytest.raises(InputError, match="would not accept"):
        coordinator.create(tmp_path / "lead", "other.example.org:443", TOY, own_certificates=files)
    invitation = coordinator.create(tmp_path / "lead", "fed.example.org:443", TOY, own_certificates=files)
    assert invitation.authority == files[0].read_text()


def test_admission(lead, tmp_path):
    first = request(lead, "St Mary")
    first.write_bytes(first.read_bytes().replace(b"\n", b"\r\n"))
    for _ in range(2):
        coordinator.admit(lead, first)
    with pytest.raises(InputError, match="taken"):
        coordinator.admit(lead, request(lead, "st mary", "second"))
    coordinator.revoke(lead, "St Mary")
    coordinator.admit(lead, tmp_path / "second" / "request.toml")
    assert [(site.name, site.revoked) for site in read_status(lead).sites] == [("st mary", False)]
    coordinator.create(tmp_path / "other", "127.0.0.1:1", TOY)
    with pytest.raises(InputError, match="another coordinator"):
        coordinator.admit(tmp_path / "other", first)


def test_a_task_may_gain_classes_but_not_lose_them(lead, tmp_path):
    coordinator.add_task(lead, "nsclc")
    (tmp_path / "lung.toml").write_text('name = "nsclc"\n[classes.LUAD]\n[classes.LCC]')
    with pytest.raises(InputError, match="lacks nsclc's class LUSC"):
        coordinator.add_task(lead, str(tmp_path / "lung.toml"))
    (tmp_path / "lung.toml").write_text('name = "nsclc"\n[classes.LUAD]\n[classes.LUSC]\n[classes.LCC]')
    coordinator.add_task(lead, str(tmp_path / "lung.toml"))
    assert read_status(lead).tasks == {"nsclc": ("LUAD", "LUSC", "LCC")}


def test_nothing_to_export_or_predict_with_yet(lead, site, cohort, tmp_path):
    assert read_status(lead).release == 0
    with pytest.raises(InputError, match="no release yet"):
        releases.export(lead, tmp_path / "model")
    with pytest.raises(InputError, match="no release yet"):
        fedslide.predict(site.path, cohort / "features")


def test_add_checks_a_cohort_at_once(site, own_cohort):
    rows = read_csv(own_cohort / "labels.csv")
    for options, complaint in (({}, "--features-from"), ({"features_from": "uni"}, "encoder uni where toy")):
        with pytest.raises(InputError, match=complaint):
            add_cohort(site, "lung", own_cohort, **options)
    with pytest.raises(InputError, match="no rows of the task 'brca'"):
        add_cohort(site, "brca", own_cohort, "toy")
    write_csv(own_cohort / "labels.csv", [{"slide_id": row["slide_id"], "label": "LCC"} for row in rows[:9]])
    with pytest.raises(InputError, match="--one-slide-per-patient"):
        add_cohort(site, "nsclc", own_cohort, "toy")
    with pytest.raises(InputError, match="row 2: unknown label 'LCC'"):
        add_cohort(site, "nsclc", own_cohort, "toy", True)
    assert withheld(site.registry) == [] and not (site.path / "bags").exists()

    add_cohort(site, "nsclc", own_cohort, "TOY", True, ["LCC"])
    site.registry.form_batches(Catalogue(tasks=(LUNG,)))
    assert withheld(site.registry) == [("nsclc", "LCC", 9, "the coordinator's task has no such class")]


def test_adding_a_cohort_again_counts_nothing_twice(site, own_cohort):
    for _ in range(2):
        assert add_cohort(site, "nsclc", own_cohort, "toy").slides == 120
    site.registry.form_batches(Catalogue(tasks=(LUNG,)))
    again = add_cohort(site, "nsclc", own_cohort, "toy")
    assert (again.slides, again.already_there, len(site.registry.batched())) == (0, 120, 120)


def test_a_tasks_name_is_kept_as_typed_and_is_never_a_path(site, own_cohort):
    with pytest.raises(InputError, match="not a task's name"):
        add_cohort(site, "/home/alice/lung", own_cohort, "toy")
    add_cohort(site, "lung", own_cohort, "toy")
    assert site.registry.unknown_tasks() == ("lung",)
    assert drop_task(site, "Lung") == 120 and site.registry.unknown_tasks() == ()


def test_slides_at_a_reused_path_get_bags_of_their_own(tmp_path):
    origin = coordinator.choose_origin("resnet50", None, "regions", False, 32)
    coordinator.create(tmp_path / "lead", f"127.0.0.1:{free_port()}", origin, method="statistics")
    site, inbox = SiteFolder(request(tmp_path / "lead", "North").parent), tmp_path / "inbox"
    (inbox / "slides").mkdir(parents=True)
    for number, side in enumerate((1024, 2048), 1):
        slide = blob_slide(inbox / "slides" / "1.svs", (side, side))
        write_csv(inbox / "labels.csv", [{"slide_id": "1", "patient_id": number, "label": "LUAD"}])
        add_cohort(site, "nsclc", inbox)
        slide.rename(inbox / "unmounted")
        with pytest.raises(InputError, match="is missing"):
            extract_intake(site, number, "cpu")
        (inbox / "unmounted").rename(slide)
        extract_intake(site, number, "cpu")
    assert [len(read_bag(site.path / pool.slides[0].path)[0]) for pool in site.registry.pools()] == [1, 4]


def test_the_flower_app_names_installed_code():
    app = tomllib.loads((Path(__file__).parents[3] / "deploy" / "flower" / "pyproject.toml").read_text())
    for component in app["tool"]["flwr"]["app"]["components"].values():
        module, name = component.split(":")
        assert callable(getattr(import_module(module), name))


def test_a_preview_shows_what_would_leave_and_stores_nothing(site, own_cohort):
    site.change_policy({"epsilon": None})
    rows = [row for row in read_csv(own_cohort / "labels.csv") if row["task"] == "nsclc"]
    write_csv(own_cohort / "labels.csv", rows[:63])
    preview = add_cohort(site, "nsclc", own_cohort, "toy", preview=True).preview
    assert not site.registry.pools() and not site.registry.open_batches() and not list(site.path.glob("bags/*"))
    assert [(entry.label, entry.slides) for entry in preview.withheld] == [("LUSC", 3)]
    add_cohort(site, "nsclc", own_cohort, "toy")
    site.registry.form_batches(Catalogue(tasks=(LUNG,)))
    assert {preview.sent[0].what[:4]: preview.sent[0].patients} == site.registry.open_batch(1).offer().patients


def test_the_leads_ways_back(lead, slides_and_spec, tmp_path):
    coordinator.admit(lead, request(lead, "West"))
    federation = new_federation("statistics")
    federation.store = open_store(lead, "coordinator")
    federation.store.put(Timing(gather_seconds=0))
    slides, spec = slides_and_spec[0], slides_and_spec[1].replace(encoder="toy")
    coordinator.add_task(lead, "nsclc")
    for site in ("North", "West"):
        teach(federation, [slide for slide in slides if slide.site == site], spec, ["nsclc"])

    assert releases.roll_back(lead, 1) == 3 and read_status(lead).held[0].name == "West/1"
    with pytest.raises(InputError, match="Did you mean 'West/1'"):
        releases.retry(lead, ["West/2"])
    assert releases.retry(lead, ["West"]) == ["West/1"] and federation.settle().release == 4
    assert releases.withdraw(lead, "West").releases == [2, 4]
    with pytest.raises(InputError, match="still holds West/1"):
        releases.export(lead, tmp_path / "model.safetensors")
    assert federation.settle().contributors == () and releases.export(lead, tmp_path / "model.safetensors") == 5

    coordinator.back_up(lead, tmp_path / "copy")
    status = read_status(tmp_path / "copy")
    assert status == read_status(lead) and status.sites[-1].revoked
    assert [release.withdrawn for release in status.releases] == [(), ("West/1",), (), ("West/1",), ()]
    printed = run_command("coordinator", "status", tmp_path / "copy").stdout
    assert "still holds the withdrawn West/1" in printed and "a rollback to release 1" in printed


def test_a_site_is_private_until_its_operator_chooses_otherwise(site):
    def after(*options):
        done = run_command("site", "policy", site.path, *options)
        profile = SiteFolder(site.path).registry.profile
        return done.returncode, profile.epsilon, profile.pinned

    pin = "3f2a-91c0-77de-0b41-a6e2-5c18"
    assert after("--pin", pin) == (0, 8, (pin,)) == (0, *after("--epsilon", "0")[1:])
    assert after("--epsilon", "none", "--unpin") == (0, None, ())
