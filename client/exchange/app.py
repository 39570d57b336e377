"""The Flower `ClientApp`: the same one in a simulation and in a hospital."""

import hashlib
import logging
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from flwr.app import Context, Error, Message
from flwr.clientapp import ClientApp

from fedslide.client.exchange.site import Site, TakenBackError
from fedslide.client.privacy.gate import NeedsNoiseError, Outgoing, PolicyError, ToNoise
from fedslide.client.privacy.noising import StaleKeyError
from fedslide.common.exchange import messages

R = TypeVar("R", bound=messages.Request)
FAULTS = {PolicyError: messages.Fault.POLICY, messages.UnusableError: messages.Fault.UNUSABLE}
# These are nobody's mistake. The coordinator plans again, or asks again.
CHANGES = {
    TakenBackError: messages.Fault.TAKEN_BACK,
    NeedsNoiseError: messages.Fault.NEEDS_NOISE,
    StaleKeyError: messages.Fault.STALE_KEY,
}
log = logging.getLogger(__name__)


def build_client_app(site: Site, on_error: Callable[[Exception], None] = lambda _: None) -> ClientApp:
    app = ClientApp()
    # The coordinator repeats a request that takes long, in case it was lost. The work is done only once.
    last: dict[str, Outgoing | ToNoise] = {}

    def once(message: Message, request: R, handler: Callable[[R], Outgoing | ToNoise]) -> Outgoing | ToNoise:
        digest = hashlib.sha256(messages.payload(message.content)).hexdigest()
        if digest not in last or isinstance(request, messages.Poll | messages.KeyQuery):
            last.clear()
            last[digest] = handler(request)
        return last[digest]

    def route(kind: type[R], handler: Callable[[R], Outgoing | ToNoise]) -> None:
        def answer(message: Message, context: Context) -> Message:
            try:
                return Message(site.gate.let_out(once(message, site.admit(message, kind), handler)), reply_to=message)
            except Exception as error:
                if type(error) in CHANGES:
                    return Message(Error(CHANGES[type(error)], ""), reply_to=message)
                # An exception's text may hold ids and paths, so it stays in the site's log and only a code leaves.
                log.exception("%s could not answer %s", site.name, kind.message_type)
                with suppress(Exception):  # The disk may be what has failed.
                    on_error(error)
                return Message(Error(FAULTS.get(type(error), messages.Fault.SITE), ""), reply_to=message)

        category, action = kind.message_type.split(".")
        getattr(app, category)(action)(answer)

    route(messages.Poll, site.announce)
    route(messages.TrainingPlan, site.prepare)
    route(messages.KeyQuery, site.give_key)
    route(messages.Collect, site.collect)
    route(messages.Release, site.accept)
    return app
