"""What torch's newer exporters and Kineto's other back ends spell differently."""

import pytest

import gpuprof_ext as gp
from gpuprof_ext.model.events import Kind
from tests.support.chrome import document, event, kernel, launch, names


def copy(name, **args):
    return event("gpu_memcpy", name, 10, 5, 0, 7, {"bytes": 64, **args})


def kinds(route, source, destination):
    return {"copy kind": route, "src kind": source, "dst kind": destination}


@pytest.mark.parametrize(
    ("written", "route"),
    [
        (copy("Memcpy", **kinds("HtoD", "pageable", "device")), ("HtoD", "Pageable", "Device")),
        (copy("Memcpy", **kinds("DtoH", "device_static", "pinned")), ("DtoH", "Device Static", "Pinned")),
        (copy("Memcpy", **kinds(9, "pinned", 1)), ("HtoH", "Pinned", "Pageable")),
        (copy("Memcpy", **kinds(99, [], -1)), ("Unknown", "Unknown", "Unknown")),
        (copy("Memcpy M2D (MEMORY(Unknown) -> DEVICE)"), ("HtoD", "Pageable", "Device")),
        (copy("Memcpy D2H (DEVICE -> HOST)"), ("DtoH", "Device", "Pinned")),
    ],
)
def test_routes_of_copies(read, written, route):
    (row,) = gp.Trace(read(document(written))).copies()
    assert (row.direction, row.source, row.destination) == route


def test_the_monitors_copies_and_memsets_get_kinetos_names(read):
    memset = event("gpu_memset", "Memset", 20, 1, 0, 7, {"bytes": 4, "memory kind": 3})
    events = read(document(copy("Memcpy", **kinds("HtoD", "pinned", "device")), memset))
    assert names(events) == ["Memcpy HtoD (Pinned -> Device)", "Memset (Device)"]


def test_memory_events_as_slices_are_counters(read):
    args = {"Device Type": 1, "Device Id": 0, "Total Allocated": 512, "Total Reserved": 2048}
    sample, own = (
        event("cpu_instant_event", "[memory]", 5, 0, args=args),
        event("user_annotation", "[memory]", 1, 9),
    )
    events = read(document(sample, own))
    assert [(c.name, c.value.tolist()) for c in events.counters] == [
        ("allocated", [512]),
        ("reserved", [2048]),
    ]
    assert events.kind.tolist() == [Kind.RANGE]


@pytest.mark.parametrize(("written", "multiprocessors"), [(132, 132), (2048, None)])
def test_the_python_exporters_count_of_multiprocessors(read, written, multiprocessors):
    events = read(document(kernel(1), deviceProperties=[{"id": 0, "maxThreadsPerMultiprocessor": written}]))
    assert events.processes[0].gpus[0].multiprocessors == multiprocessors


@pytest.mark.parametrize(
    "category",
    ["xpu_runtime", "xpu_driver", "mtia_runtime", "privateuse1_runtime", "privateuse1_driver", "hpu_op"],
)
def test_launches_of_other_accelerators(read, category):
    call = event(category, "enqueue", 2, 1, args={"correlation": 1})
    trace = gp.Trace(read(document(event("cpu_op", "aten::mm", 1, 5), call, kernel(10, correlation=1))))
    assert [(row.name, row.gpu_ns) for row in trace.operators()] == [("aten::mm", 4000)]


def test_a_devices_other_records_are_neither_work_nor_a_second_process(read):
    events = read(document(launch(1, 1), event("cuda_event", "Event", 5, 0, 0, 7)))
    assert [(lane.device, lane.name) for lane in events.lanes] == [(None, ""), (0, "")]
    assert not gp.Trace(events).summary().streams


@pytest.mark.parametrize("written_on", [("call",), ("kernel",), ("call", "kernel")])
@pytest.mark.parametrize(
    ("call", "blocks"),
    [
        ("hipExtModuleLaunchKernel", [9, 2, 1]),
        ("hipHccModuleLaunchKernel", [9, 2, 1]),
        ("hipModuleLaunchKernel", [2050, 4, 1]),
        ("hipExtLaunchKernel", [2050, 4, 1]),
    ],
)
def test_rocms_grids_count_blocks_also_after_saving(read, tmp_path, call, blocks, written_on):
    sizes = {"grid": [2050, 4, 1], "block": [256, 2, 1]}
    on_call, on_kernel = (sizes if side in written_on else {} for side in ("call", "kernel"))
    called = event("cuda_runtime", call, 1, 2, args={"correlation": 1, **on_call})
    first = read(document(called, kernel(10, correlation=1, **on_kernel)))
    for events in first, gp.load(gp.Trace(first).save(tmp_path / "again.json"))._events:
        assert events.detail_of("grid", events.kind == Kind.KERNEL).tolist() == [blocks]
