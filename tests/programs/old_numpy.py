"""Calls that NumPy 1.18, the last for TF 1.15, took. Run as a script, it prints what they give."""
import json
import pickle

import numpy as np
from numpy import percentile


def result():
    x = np.array([[4.0, 1.0, 7.0], [2.0, 9.0, 3.0]])
    changed = x.copy()
    changed.itemset(4, -1), changed.itemset((0, 1), -2), changed.itemset(0, 2, -3), changed.itemset(0, 5)
    rows = np.array([[1, 2], [3]])
    found = {
        "percentile": [percentile(x, 30, interpolation=how) for how in ("lower", "midpoint")],
        "quantile": np.nanquantile(x, 0.7, axis=1, interpolation="nearest"),
        "reshape": np.reshape(a=x, newshape=(3, 2), order="F"),
        "bytes": np.fromstring(x.tostring(), count=4),
        "writable": np.fromstring("ab", np.uint8).flags.writeable,
        "text": np.fromstring("1 2", dtype=int, sep=" "),
        "copy": [np.array(x, copy=False) is x, np.array(x, "f", copy=False).itemsize],
        "uneven": [str(rows.dtype), rows.tolist(), np.shape([[1], []]), np.asarray([x, [1]]).shape],
        "normed": np.histogram(x, [0, 2, 10], normed=True)[0],
        "normed2d": np.histogram2d(x[0], x[1], 2, normed=True)[0],
        "corrcoef": np.corrcoef(x, bias=1).round(9),
        "stack": np.hstack(row * 2 for row in x),
        "values": np.stack({"a": x[0]}.values(), axis=1),
        "sum": np.sum(row for row in x),
        "itemset": changed,
        "ptp": x.ptp(axis=0),
        "swapped": np.arange(2, dtype="<i2").newbyteorder(),
        "names": [np.asfarray([1], int).dtype.name, np.alen(x), np.cast["int32"](1.7).item()],
        "pickled": pickle.loads(pickle.dumps(np.sum))(x),
    }
    return json.loads(json.dumps(found, default=lambda value: value.tolist()))


if __name__ == "__main__":
    print(json.dumps(result()))
