"""A user's 4-bit KIVI cache with one fault, which the variable FAULT describes in JSON.

`kind` is one of KINDS, and the other keys are those that `kvgate diagnose` should answer with.
"""

import json
import os

import torch

from kvgate.embedded.formats.kivi import GROUP, KiviStore, int4_kivi

KINDS = {
    "two bits": "groups are rounded to 2 bits before they are packed in 4",
    "noise": "new states are stored with noise of 15% of their size",
    "scale": "states are read back 20% too large",
    "shift": "states are read one token off",
    "too long": "once the context passes the position, all of it is read back 20% too large",
}


class FaultyStore(KiviStore):
    def __init__(self, along, fault):
        super().__init__(4, along)
        self.fault = fault
        self.kind = None

    def update(self, states):
        past, start = len(self), self.fault["from_position"]
        phase = "decode" if states.shape[2] == 1 and past else "prefill"
        self.kind = self.fault["kind"] if self.fault["phase"] in (phase, "both") else None
        if self.kind == "noise":
            noise = torch.randn(states.shape, generator=torch.Generator().manual_seed(past))
            noise[:, :, : max(0, start - past)] = 0
            self.append(states + 0.15 * states.std() * noise)
            return torch.cat([self.read()[:, :, :past], states], dim=2)
        seen = super().update(states).clone()
        if self.kind == "scale":
            seen[:, :, start:past] *= 1.2
        elif self.kind == "shift":
            seen[:, :, start:past] = seen[:, :, start:past].roll(1, dims=2)
        elif self.kind == "too long" and len(self) > start:
            seen[:, :, :past] *= 1.2
        return seen

    def flush(self, states):
        if self.kind == "two bits":
            coarse = KiviStore(2, self.along)
            coarse.tail, coarse.blocks = states[:, :, :0], coarse.quantize(states)
            spared = max(0, self.fault["from_position"] // GROUP * GROUP - self.packed_tokens)
            states = torch.cat([states[:, :, :spared], coarse.read()[:, :, spared:]], dim=2)
        super().flush(states)


def planted(config, fault=None):
    cache = int4_kivi(config)
    fault = fault or json.loads(os.environ.get("FAULT", "{}"))
    for layer in (cache.layers[index] for index in fault.get("layers", [])):
        if fault["tensor"] != "values":
            layer.key_store = FaultyStore("tokens", fault)
        if fault["tensor"] != "keys":
            layer.value_store = FaultyStore("channels", fault)
    return cache
