"""The coordinator, when a site's replies are wrong or do not come."""

from itertools import count

import pytest
import torch

from fedslide.client.site import Site
from fedslide.common import messages
from fedslide.common.joining import Catalogue
from fedslide.common.model import Model
from fedslide.server.link import Connection, Link, SitesLostError
from fedslide.server.state import Activity, Timing
from helpers import QUICK, new_federation, teach


def with_statistics(reply, **changes):
    return reply.replace(statistics=(reply.statistics[0].replace(**changes),))


SPOILERS = {
    "the change is not finite": ("train", lambda reply: reply.replace(change=reply.change * torch.nan)),
    "the change has the wrong type or shape": ("train", lambda reply: reply.replace(change=reply.change[:1])),
    "counts are not those announced": ("describe", lambda reply: with_statistics(reply, patients=(10**9, -1))),
    "class mean has the wrong": ("describe", lambda reply: with_statistics(reply, slide_means=torch.ones(1))),
    "references are not of the batches": ("assess", lambda reply: reply.replace(references=())),
    "malformed Update": ("train", lambda _: messages.Done()),
}


@pytest.mark.parametrize("complaint", SPOILERS)
def test_a_bad_reply_is_never_summed(slides_and_spec, monkeypatch, complaint):
    name, spoil = SPOILERS[complaint]
    honest = getattr(Site, name)

    def handler(site, request):
        outgoing = honest(site, request)
        return type(outgoing)(spoil(outgoing.reply), outgoing.cells) if site.name == "West" else outgoing

    monkeypatch.setattr(Site, name, handler)
    federation = new_federation(**QUICK)
    with pytest.raises(SitesLostError, match=f"^West .*{complaint}"):
        teach(federation, *slides_and_spec)
    assert federation.store.last(Model) == 0


def test_a_batch_of_other_features_waits_with_its_reason(slides_and_spec):
    slides, spec = slides_and_spec
    federation = new_federation(**QUICK)
    federation.add([slide for slide in slides if slide.site == "North"], spec)
    federation.add([slide for slide in slides if slide.site == "West"], spec.replace(encoder="other"))
    told = []
    model = federation.settle(lambda _: told.extend(federation.store.require(Activity).waiting))
    assert {batch.site for batch in model.batches} == {"North"}
    assert "encoder other where undeclared" in told[0].reason
    assert "encoder other where undeclared" in federation.ledgers["West"].withheld()[0].reason


@pytest.mark.parametrize(("roster", "complaint"), [({"North": None}, "was away"), ({}, "was revoked")])
def test_a_site_that_stays_away_is_given_up(roster, complaint):
    federation = new_federation()
    federation.store.put(Timing(patience_seconds=0.1))
    with pytest.raises(SitesLostError, match=complaint):
        Link(federation.grid, lambda: roster, federation.store).ask(
            {"North": messages.Poll(catalogue=Catalogue())}, messages.Announcement
        )


def test_a_restarted_site_is_asked_again(slides_and_spec):
    federation = new_federation()
    federation.add(slides_and_spec[0][:1], slides_and_spec[1])
    push, pushes, starts = federation.grid.push_messages, [], iter("aaab")

    def lose_the_first(outgoing):
        pushes.append(outgoing)
        return push(outgoing) if len(pushes) > 1 else ["lost"]

    federation.grid.push_messages = lose_the_first
    link = Link(federation.grid, lambda: {"North": Connection(2, next(starts))}, federation.store)
    assert list(link.ask({"North": messages.Poll(catalogue=Catalogue())}, messages.Announcement)) == ["North"]
    assert len(pushes) == 2


def test_a_site_that_keeps_crashing_on_a_request_is_given_up():
    federation, starts = new_federation(), map(str, count())
    federation.grid.push_messages = lambda _: ["lost"]
    link = Link(federation.grid, lambda: {"North": Connection(2, next(starts))}, federation.store)
    with pytest.raises(SitesLostError, match="restarted again and again"):
        link.ask({"North": messages.Poll(catalogue=Catalogue())}, messages.Announcement)
