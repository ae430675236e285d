"""Small Chrome traces, laid out as torch.profiler lays them out."""

import json


def event(category, name, ts, dur, pid=100, tid=100, args=None):
    return {"ph": "X", "cat": category, "name": name, "pid": pid, "tid": tid, "ts": ts, "dur": dur} | {
        "args": args or {}
    }


def kernel(ts, dur=4, name="scale", stream=7, **args):
    return event("kernel", name, ts, dur, 0, stream, {"device": 0, "stream": stream, **args})


def launch(ts, correlation, dur=2, name="cudaLaunchKernel", **where):
    return event("cuda_runtime", name, ts, dur, args={"correlation": correlation}, **where)


def document(*events, **header):
    """Events that are given as bytes go in as they are."""
    listed = b",\n".join(each if isinstance(each, bytes) else json.dumps(each).encode() for each in events)
    fields = json.dumps({"schemaVersion": 1, **header})[:-1].encode()
    return b'%s,\n"traceEvents": [\n%s\n],\n"traceName": "trace.json"\n}\n' % (fields, listed)


def names(events, kind=None):
    chosen = events.name if kind is None else events.name[events.kind == kind]
    return [events.names[index] for index in chosen]
