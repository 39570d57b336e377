"""Real processes and TLS, by the documented commands."""

import os
import shutil
import signal
from pathlib import Path

import numpy as np
import torch

from fedslide.client.daemon.folder import SiteFolder
from fedslide.common.model import Model
from fedslide.common.state_folder import open_store
from fedslide.server.daemon.status import read_status
from fedslide.server.state import Activity
from fedslide.simulations.loopback import Loopback, wait_for
from fedslide.simulations.synthetic_slides import Look, Stain, draw_texture
from helpers import child_named, children_of, new_federation, read_csv, site_cohort, teach, write_csv
from slides import blob_slide

LOOKS = {
    ("nsclc", "LUAD"): Look(lumen=30, lumina_per_mm2=90),
    ("nsclc", "LUSC"): Look(nucleus=8),
    ("brca", "IDC"): Look(nuclei_per_mm2=9000),
    ("brca", "ILC"): Look(nucleus=2, nuclei_per_mm2=600),
}


def slide_cohort(folder, site, task):
    (folder / "slides").mkdir(parents=True)
    rng, rows = np.random.default_rng(list(site.encode())), []
    for (of_task, label), look in LOOKS.items():
        for number in range(9 * (of_task == task)):
            rows.append(
                {
                    "slide_id": f"secret-slide-{site}{label}{number}",
                    "patient_id": f"SECRET-PATIENT-{site}{label}{number}",
                    "label": label,
                }
            )
            blob_slide(
                folder / "slides" / f"{rows[-1]['slide_id']}.svs",
                (1024, 1024),
                texture=draw_texture(look, Stain(), 1.0, rng),
            )
    write_csv(folder / "labels.csv", rows)
    return folder


def test_three_sites_and_two_tasks(tmp_path):
    encoder = ("--encoder", "resnet50", "--input-size", 32)
    with Loopback(
        tmp_path, *encoder, "--gather", 1, "--set", "rounds=2", "--set", "width=16", "--set", "min_steps=8"
    ) as net:
        net.command("coordinator", "add-task", net.folder, "nsclc")
        net.start("coordinator")
        cohorts = {
            site: slide_cohort(tmp_path / f"ward-{site}", site, task)
            for site, task in (("North", "nsclc"), ("South", "nsclc"), ("West", "brca"))
        }
        for site in ("South", "West"):
            net.command("extract", cohorts[site] / "slides", "--out", cohorts[site] / "features", *encoder)
        for site in ("North", "South"):
            net.command("site", "add", net.join(site), "nsclc", "--data", cohorts[site])
        shutil.rmtree(cohorts["South"])
        net.start("North", "South")
        wait_for(lambda: (found := read_status(net.folder).releases) and len(found[-1].batches) == 2)

        # A site joins late, with a task that the coordinator does not know yet.
        west = net.join("West", admit=False)
        net.command("site", "add", west, "brca", "--data", cohorts["West"])
        net.start("West")
        wait_for(lambda: "not admitted" in net.command("site", "status", west))
        net.command("coordinator", "admit", net.folder, west / "request.toml")
        wait_for(lambda: "add-task" in net.command("coordinator", "status", net.folder))
        assert "has not added this task" in net.command("site", "status", west)
        assert "FAILED" not in net.command("site", "doctor", west)
        newest = net.status()["release"] + 1
        net.command("coordinator", "add-task", net.folder, "brca")
        for site in cohorts:
            wait_for(lambda site=site: SiteFolder(tmp_path / site).ledger.progress().release == newest)
        status = net.status()
        assert [(site["name"], site["connected"]) for site in status["sites"]] == [(site, True) for site in cohorts]
        assert status["releases"][-1]["scores"]["brca"] == "too few patients"
        assert net.status("West")["batches"][0]["state"] == f"in release {newest}"

        # North answers for a task that it never held.
        net.command("predict", tmp_path / "North", cohorts["West"] / "slides", "--out", tmp_path / "answers")
        assert (
            np.mean(
                [
                    row["predicted_label"] in row["slide_id"]
                    for row in read_csv(tmp_path / "answers" / "predictions.csv")
                ]
            )
            > 0.9
        )

        net.command("coordinator", "revoke", net.folder, "South")
        wait_for(lambda: "revoked" in net.command("site", "status", tmp_path / "South"))
        processes = [pid for daemon in net.daemons.values() for pid in children_of(daemon)]
        assert net.stop(*net.daemons) == [0] * 4
        assert len(processes) >= 11 and not [pid for pid in processes if Path(f"/proc/{pid}").exists()]
        net.command("coordinator", "export", net.folder, "--out", tmp_path / "model.safetensors")

    model = Model.load(tmp_path / "model.safetensors")
    assert (model.release, len(model.classes), model.contributors) == (newest, 4, tuple(cohorts))
    assert model.to_bytes() == SiteFolder(west).store.require(Model, newest).to_bytes()
    seen = b"".join(
        path.read_bytes() for path in [tmp_path / "coordinator.log", *net.folder.rglob("*")] if path.is_file()
    ).lower()
    assert b"release 1 is ready" in seen
    assert not [
        secret
        for secret in (b"secret-slide", b"secret-patient", b"ward-", bytes(west).lower(), b"bags/")
        if secret in seen
    ]
    for folder in (net.folder, tmp_path / "North", west):
        assert not [path for path in (folder, *folder.rglob("*")) if path.stat().st_mode & 0o077]


def test_the_network_gives_the_simulators_model_through_restarts(tmp_path, cohort, slides_and_spec):
    sites, rounds = ("North", "South"), 5
    with Loopback(tmp_path, "--features-from", "toy", "--seed", 3, "--gather", 0, "--set", f"rounds={rounds}") as net:
        store = open_store(net.folder, "coordinator")
        for site in sites:
            data = site_cohort(cohort, tmp_path / f"data-{site}", site)
            net.command("site", "add", net.join(site), "nsclc", "--data", data, "--features-from", "toy")
            net.command("site", "add", tmp_path / site, "rcc", "--data", data, "--features-from", "toy")
        net.start("coordinator", *sites)
        # Both sites must be in each stage, so a task is added only once both are waiting with it.
        wait_for(lambda: len(read_status(net.folder).waiting) == 4)
        net.command("coordinator", "add-task", net.folder, "nsclc")
        wait_for(lambda: store.require(Activity).round >= 1)
        os.kill(child_named(net.daemons["North"], "supernode"), signal.SIGKILL)
        wait_for(lambda: store.require(Activity).round >= 3, 50)
        net.stop("coordinator", "South")
        assert read_status(net.folder).stage.round >= 3
        net.start("coordinator", "South")
        wait_for(lambda: all(SiteFolder(tmp_path / site).ledger.progress().release for site in sites))
        net.command("coordinator", "add-task", net.folder, "rcc")
        wait_for(lambda: read_status(net.folder).release == 2)
        real = store.require(Model, 2)

    slides, spec = slides_and_spec
    simulated = teach(new_federation(seed=3, rounds=rounds), [slide for slide in slides if slide.site in sites], spec)
    assert (real.classes, real.batches, real.fusion) == (simulated.classes, simulated.batches, simulated.fusion)
    torch.testing.assert_close(real.network.weights, simulated.network.weights, atol=1e-5, rtol=0)
    torch.testing.assert_close(real.closed_form.weight, simulated.closed_form.weight, atol=1e-3, rtol=1e-3)
