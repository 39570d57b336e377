"""The rounds benchmark's app for stock Flower: it carries a round's messages, and trains nothing."""

import json
import time
from pathlib import Path

import torch
from flwr.app import Context, Message
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp

from fedslide.common.exchange.messages import pack, unpack
from fedslide.common.storage.files import write_file
from fedslide.common.sums.protocol import Subtotal
from fedslide.common.sums.weight_change import WeightChange

server_app, client_app = ServerApp(), ClientApp()


@client_app.train("round")
def echo(message: Message, context: Context) -> Message:
    return Message(pack(Subtotal(total=unpack(message, WeightChange).weights + context.node_id % 7)), reply_to=message)


@server_app.main()
def time_rounds(grid: Grid, context: Context) -> None:
    while len(nodes := list(grid.get_node_ids())) < 2:
        time.sleep(0.5)
    seconds = []
    for number in range(1, int(context.run_config["rounds"]) + 1):
        content = pack(WeightChange(stage=1, round=number, weights=torch.randn(int(context.run_config["weights"]))))
        started = time.perf_counter()
        for reply in grid.send_and_receive([Message(content, node, "train.round") for node in nodes]):
            unpack(reply, Subtotal)
        seconds.append(time.perf_counter() - started)
    write_file(Path(str(context.run_config["out"])), json.dumps(seconds))
