"""Takes packed batches apart, with plain loops."""

import numpy as np


def unpack(x, y, weights):
    """The same examples, each in a row of its own. The padding id is 0."""
    length, slots = x["token_ids"].shape[1], x["mask_positions"].shape[1]

    def padded(values, size):
        return np.pad(values, (0, size - len(values)))

    examples = []
    for row, real in enumerate(x["padding_mask"]):
        assert not x["token_ids"][row, ~real].any()
        numbers = np.unique(x["example_ids"][row, real])
        for number in numbers:
            own = np.flatnonzero(real & (x["example_ids"][row] == number))
            chosen = np.isin(x["mask_positions"][row], own) & (weights["mlm"][row] > 0)
            own_x = {
                key: padded(x[key][row, own], length) for key in ("token_ids", "segment_ids", "padding_mask")
            }
            own_x["mask_positions"] = padded(x["mask_positions"][row, chosen] - int(own[0]), slots)
            targets = [{"mlm": padded(part["mlm"][row, chosen], slots)} for part in (y, weights)]
            if "nsp" in y:
                assert x["cls_positions"][row, number] == own[0]
                targets[0]["nsp"], targets[1]["nsp"] = y["nsp"][row, number], weights["nsp"][row, number]
            examples.append((own_x, *targets))
        assert "nsp" not in y or not weights["nsp"][row, len(numbers) :].any()
    unpacked = [
        {key: np.stack([part[key] for part in parts]) for key in parts[0]}
        for parts in zip(*examples, strict=True)
    ]
    assert unpacked[2]["mlm"].sum() == weights["mlm"].sum()
    return unpacked
