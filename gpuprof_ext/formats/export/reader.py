"""Events from one of our own exports."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from ...model.causes.projection import positions_by
from ...model.events import UNKNOWN, Counter, Events
from ...model.units import counted, unit_named
from ..chrome.records import NO_TIME, NULL, ExportRecord, floats, nanoseconds, whole_numbers
from ..chrome.scanner import Scanner
from .header import Tables


def read_export(scanner: Scanner, tables: Tables, forms: Events) -> Events:
    slices, samples, warnings = [], [], scanner.warnings
    for batch in scanner.batches(ExportRecord):
        complete = [event for event in batch if event.ph == "X"]
        slices.append(
            (
                whole_numbers([event.gp for event in complete]),
                nanoseconds([event.ts for event in complete]),
                nanoseconds([event.dur for event in complete]),
                whole_numbers([event.args.correlation for event in complete]),
                whole_numbers([event.args.link for event in complete] if len(forms.links) > 1 else []),
            )
        )
        counts = [event for event in batch if event.ph == "C"]
        value = floats([each.args.value if each.args.bytes is NULL else each.args.bytes for each in counts])
        samples.append((whole_numbers([e.gp for e in counts]), nanoseconds([e.ts for e in counts]), value))
    form, start, duration, correlation, link = map(np.concatenate, zip(*slices, strict=True))
    del slices
    sound = (form >= 0) & (form < len(forms)) & (start != NO_TIME) & (duration >= 0)
    if strangers := int((~sound).sum()):
        warnings.append(f"Left out {counted(strangers, 'event')} added or changed since the export.")
    if tables.unfinished_step is not None:
        sound &= form != tables.unfinished_step
    if not sound.all():
        form, start, duration, correlation = (each[sound] for each in (form, start, duration, correlation))
    losses, provenance = forms.losses, forms.provenance
    if (missing := tables.events - len(form)) > 0:
        warnings.append(
            f"The file lacks {missing:,} of the {counted(tables.events, 'event')} that were exported."
        )
        losses = replace(losses, dropped=None if losses.dropped is None else losses.dropped + missing)
        provenance = replace(provenance, ends_early=True, cut_short=True)
    events = forms.take(form)
    if len(link):
        events.link[:] = np.where((link > 0) & (link < len(forms.links)), link, 0)[sound]
    start -= tables.shift_ns
    correlation[correlation != UNKNOWN] -= tables.correlation_shift
    counters = _counters(tables, *map(np.concatenate, zip(*samples, strict=True)))
    events = replace(events, start=start, end=start + duration, correlation=correlation)
    return replace(events, counters=counters, losses=losses, provenance=provenance)


def _counters(
    tables: Tables, which: NDArray[np.int64], time: NDArray[np.int64], value: NDArray[np.float64]
) -> tuple[Counter, ...]:
    counters = []
    timed = np.flatnonzero((time != NO_TIME) & np.isfinite(value))
    samples_of = positions_by(which[timed])
    for index, each in enumerate(tables.counters):
        here = timed[samples_of[index]]
        here = here[np.argsort(time[here], kind="stable")]
        samples, unit = (time[here] - tables.shift_ns, value[here]), unit_named(each.unit)
        counters.append(Counter(each.name, each.process, each.device, *samples, unit, each.track))
    return tuple(counters)
