"""Real processes and TLS, by the documented commands."""

import shutil
from pathlib import Path

import numpy as np

from fedslide.client.daemon.folder import SiteFolder
from fedslide.common.model import Model
from fedslide.server.daemon.status import read_status
from fedslide.simulations.federations.loopback import Loopback, children_of, wait_for
from fedslide.simulations.synthetic.slides import Look, Stain, draw_texture
from helpers import read_csv, write_csv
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
            net.command("site", "add", net.join(site, noise=False), "nsclc", "--data", cohorts[site])
        shutil.rmtree(cohorts["South"])
        net.start("North", "South")
        wait_for(lambda: (found := read_status(net.folder).releases) and len(found[-1].batches) == 2)

        # A site joins late, with a task that the coordinator does not know yet.
        west = net.join("West", admit=False, noise=False)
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
            wait_for(lambda site=site: SiteFolder(tmp_path / site).registry.progress().release == newest)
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
        processes = [pid for daemon in net.daemons.values() for pid in children_of(daemon).values()]
        assert net.stop(*net.daemons) == [0] * 4
        assert len(processes) >= 11 and not [pid for pid in processes if Path(f"/proc/{pid}").exists()]
        net.command("coordinator", "export", net.folder, "--out", tmp_path / "model.safetensors")

    card = (tmp_path / "model.card.html").read_text()
    assert all(words in card for words in ("Apache-2.0", "unchecked", "at least 5 patients", "LUSC", "West"))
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
