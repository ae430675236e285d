"""The four reports of %gpumem: the state of the GPUs, a release, a shortage, and a measurement."""

from collections.abc import Sequence

from ...memory.holders.claims import Holder
from ...memory.holders.release import Released
from ...memory.sampling.log import GpuLog
from ...memory.sampling.sampler import Sampler
from ...memory.shortage import Shortage
from ...memory.usage import Usage
from ...model.units import counted, format_duration, format_memory, format_share
from ..document import html
from ..document.cells import Cell, clip
from ..document.memory_page import Page
from . import memory_plot
from .memory_plot import Part

_HOLDERS_SHOWN = 15
_LARGEST_HOLDERS = 6
_PROCESSES_SHOWN = 3
_UNEXPLAINED = "cuBLAS workspaces, CUDA graphs, libraries, garbage"


def state(
    gpus: Sequence[Usage],
    holders: Sequence[Holder],
    warnings: Sequence[str],
    last_error: tuple[Shortage, Usage | None] | None,
) -> Page:
    page = Page()
    if last_error:
        why, gpu = last_error
        page.callout(f"The last failed cell ran out of memory{_request(why, gpu)}", why.verdict, why.advice)
    return _add_state(page, gpus, holders, warnings)


def _request(why: Shortage, gpu: Usage | None) -> str:
    where = f" on GPU {gpu.device}" if gpu else ""
    asked = "an unknown amount" if why.asked_bytes is None else format_memory(why.asked_bytes)
    free = "" if why.free_bytes is None else f", with {format_memory(why.free_bytes)} free"
    return f"{where}: asked for {asked}{free}{' now' if why.free_is_from_later else ''}"


def released(
    done: Released, gpus: Sequence[Usage], holders: Sequence[Holder], warnings: Sequence[str]
) -> Page:
    page = Page().headline(f"Regained {format_memory(done.regained_bytes)}")
    cleared = (
        f"Cleared {', '.join(done.cleared)}." if done.cleared else "No output or traceback held GPU memory."
    )
    page.paragraph(
        f"{cleared} Tensors and arrays of {format_memory(done.array_bytes)} were freed, and torch's cache "
        "was emptied. No variable was changed."
    )
    return _add_state(page, gpus, holders, warnings)


def shortage(why: Shortage, gpu: Usage | None, holders: Sequence[Holder], warnings: Sequence[str]) -> Page:
    page = Page().headline(f"Out of memory{_request(why, gpu)}")
    page.callout(why.verdict, why.advice).paragraph(why.fragmentation).paragraph(why.others).warnings(
        warnings
    )
    if gpu:
        _add_bar(page, gpu)
    _add_holders(page, gpu, holders, _LARGEST_HOLDERS)
    return page.note("The traceback keeps the failed code's tensors alive: %gpumem --release frees them.")


def _add_state(page: Page, gpus: Sequence[Usage], holders: Sequence[Holder], warnings: Sequence[str]) -> Page:
    if not gpus:
        page.headline("No GPU to show")
    for gpu in gpus:
        free = f"{format_memory(gpu.free_bytes)} free of " if gpu.free_bytes is not None else ""
        size = "size unknown" if gpu.total_bytes is None else format_memory(gpu.total_bytes)
        page.heading(f"GPU {gpu.device}, {gpu.name}: {free}{size}")
        _add_bar(page, gpu)
        rows = [
            [part.label, _size(part.size), _share(part.size, gpu.total_bytes), part.detail]
            for part in _parts(gpu)
        ]
        page.table(["", "Memory", "Share", ""], rows, left=(0, 3))
        _add_holders(page, gpu, holders, _HOLDERS_SHOWN)
    if not gpus:
        _add_holders(page, None, holders, _HOLDERS_SHOWN)
    if any(holder.hidden for holder in holders):
        page.paragraph("IPython keeps the hidden holders alive: %gpumem --release clears them.")
    return page.warnings(warnings)


def _parts(gpu: Usage) -> list[Part]:
    torch = next((pool for pool in gpu.pools if pool.library == "torch"), None)
    cache = ""
    if torch and gpu.cache_bytes:
        cache = "freed, and kept for torch to use again"
        if torch.gaps is None:
            cache += "; fragmentation is unknown with expandable segments"
        elif torch.gaps:
            cache += f"; {format_memory(torch.gaps)} of it is gaps between live tensors"
    pools = [
        f"{pool.library}'s pool {format_memory(pool.reserved)}" for pool in gpu.pools if pool is not torch
    ]
    rest = ", ".join([*pools, "the CUDA context, other libraries"]) if gpu.rest_bytes != 0 else ""
    others = ", ".join(f"{name} {_size(size)}" for name, size in gpu.processes[:_PROCESSES_SHOWN])
    if more := gpu.processes[_PROCESSES_SHOWN:]:
        others += f", and {len(more)} more"
    if gpu.other_bytes and not others:
        others = "not listed: in another container, or drawing graphics"
    return [
        Part("Live tensors", gpu.tensor_bytes, html.ACCENT, "#"),
        Part("torch's cache", gpu.cache_bytes, "#9cc8ee", "+", cache),
        Part("Rest of this process", gpu.rest_bytes, "#4aa564", "=", rest),
        Part("Other processes", gpu.other_bytes, "#e07b39", "o", others),
        Part("Driver's reserve", gpu.driver_bytes, html.MUTED, "x"),
        Part("Free", gpu.free_bytes, "rgba(128,128,128,0.2)", "."),
    ]


def _add_bar(page: Page, gpu: Usage) -> None:
    if not gpu.total_bytes:
        return
    parts = _parts(gpu)
    if any(part.size is None for part in parts):
        unknown = max(gpu.total_bytes - sum(part.size or 0 for part in parts), 0)
        parts.insert(2, Part("Unknown", unknown, "#c9b458", "?"))
    description = ", ".join(f"{part.label} {_size(part.size)}" for part in parts)
    total = max(gpu.total_bytes, sum(part.size or 0 for part in parts))
    page.picture(memory_plot.bar_svg(parts, total), description, memory_plot.bar_text(parts, total))


def _add_holders(page: Page, gpu: Usage | None, holders: Sequence[Holder], most: int) -> None:
    holders = [holder for holder in holders if not gpu or holder.device == gpu.device]
    explained = sum(holder.counted_bytes for holder in holders)
    pools = gpu.pools if gpu else ()
    unexplained = max(sum(pool.in_arrays for pool in pools) - explained, 0)
    rounding = sum(pool.allocated - pool.in_arrays for pool in pools)
    whole = explained + unexplained + rounding
    if not whole:
        return

    def row(name: str | Cell, kind: str, size: int, alive: str, note: str) -> list[str | Cell]:
        return [name, kind, Cell(format_memory(size), f"{size:,} bytes", size / whole), alive, note]

    rows = []
    for holder in holders[:most]:
        note = "; ".join(filter(None, ["hidden" if holder.hidden else "", holder.note]))
        name = Cell(clip(holder.name, 60), code=True)
        rows.append(
            row(name, clip(holder.type, 30), holder.counted_bytes, format_memory(holder.alive_bytes), note)
        )
    if rest := holders[most:]:
        rows.append(
            row(counted(len(rest), "more holder"), "", sum(item.counted_bytes for item in rest), "", "")
        )
    if unexplained:
        rows.append(row("No variable", "", unexplained, "", _UNEXPLAINED))
    if rounding >= 2**20:
        rows.append(row("Rounding", "", rounding, "", "torch's blocks are larger than the tensors in them"))
    page.heading("Who holds it").table(["Holder", "Type", "Counted once", "Keeps alive", ""], rows, (0, 1, 4))


def measured(sampler: Sampler) -> Page:
    backend, gpus = sampler.backend, sampler.log.gpus
    page = Page().headline(_verdict(sampler))
    for gpu in gpus:
        if line := gpu.peak_line:
            whose = f"GPU {gpu.index}'s peak" if len(gpus) > 1 else "The peak"
            place = f"{line.file}, line {line.line}" + (
                "" if line.function == "<module>" else f", in {line.function}"
            )
            how = "at" if gpu.peak_line_is_exact else "at or just before"
            page.callout(f"{whose} was reached {how} {place}", clip(line.source, 200))
    rows = []
    for gpu in gpus:
        for name in backend.series:
            series = gpu.series[name]
            sizes = (
                _size(series.start),
                _size(series.peak),
                _size(series.end),
                _size(series.change, signed=True),
            )
            rows.append([_gpu_name(gpu) if name == backend.series[0] else "", name, *sizes])
    if rows:
        page.table(["GPU", "", "Start", "Peak", "End", "Change"], rows, left=(0, 1))
    if counts := [gpu.retries for gpu in gpus if gpu.retries is not None]:
        retries = counted(sum(counts), "allocator retry", "allocator retries")
        if sum(counts):
            page.paragraph(f"{retries}: memory ran short, so torch waited for the GPU and emptied its cache.")
        else:
            page.note("No allocator retries.")
    page.warnings(sampler.log.warnings).note(f"Backend {backend.name} sees {backend.sees}.")
    if lines := memory_plot.lines_of(sampler):
        page.plot(lambda: memory_plot.plot(lines))
    return page


def _verdict(sampler: Sampler) -> str:
    gpus = sampler.log.gpus
    if not gpus:
        return "GPU memory was not measured"
    start = peak = end = 0
    for gpu in gpus:
        series = gpu.series[sampler.backend.series[0]]
        if (highest := series.peak) is None:
            return "The peak of GPU memory is unknown"
        start, peak, end = start + (series.start or 0), peak + highest, end + (series.end or 0)
    over = f" over {len(gpus)} GPUs" if len(gpus) > 1 else ""
    return (
        f"Peak {format_memory(peak)}{over} ({_size(peak - start, signed=True)}), "
        f"end {format_memory(end)} ({_size(end - start, signed=True)}), "
        f"in {format_duration(sampler.end_ns - sampler.start_ns)}"
    )


def _gpu_name(gpu: GpuLog) -> str:
    number = "" if gpu.index is None else f"{gpu.index}: "
    return number + gpu.name + (f" ({format_memory(gpu.total)})" if gpu.total else "")


def _size(size: int | None, signed: bool = False) -> str:
    if size is None:
        return "unknown"
    return ("−" if size < 0 else "+" if signed else "") + format_memory(abs(size))


def _share(size: int | None, total: int | None) -> str:
    return "" if size is None or not total else format_share(size, total)
