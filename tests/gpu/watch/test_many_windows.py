"""--watch for as many windows as days of a run would take."""

import pytest

from tests.support.traces import run_script

pytest.importorskip("torch")
pytestmark = pytest.mark.gpu


def test_a_thousand_windows_beside_a_loader(tmp_path):
    run_script(
        tmp_path,
        """
        import time, torch, gpuprof_ext as gp
        from gpuprof_ext.capture.cupti.state import state
        from gpuprof_ext.capture.watch import schedule

        schedule._MOST_STEPS = 2

        def resident():
            return int(open("/proc/self/statm").read().split()[1]) * 4096 / 1e6

        data = torch.utils.data.TensorDataset(torch.randn(64 * 1400, 64), torch.randn(64 * 1400, 1))
        loader = torch.utils.data.DataLoader(data, 64, num_workers=2, pin_memory=True)
        model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 1)).cuda()
        optimizer, sizes, was_open, steps = torch.optim.SGD(model.parameters(), 1e-3), [], False, 0
        began, stayed = time.monotonic(), 0
        with gp.record(watch=True, budget="100%") as recording:
            while len(sizes) < 1000:
                for x, y in loader:
                    loss = (model(x.cuda(non_blocking=True)) - y.cuda(non_blocking=True)).square().mean()
                    loss.backward()
                    optimizer.step()
                    steps += 1
                    if was_open and not state.session:
                        sizes.append(resident())
                        stayed += state.attached
                        if len(sizes) % 100 == 0:
                            print(len(sizes), sizes[-1], time.monotonic() - began, stayed)
                    was_open = bool(state.session)
                    if len(sizes) == 1000:
                        break
        trace = recording.trace
        print(repr(trace), trace.summary().warnings, trace._events.runs[0].windows_cost_ns / len(sizes))
        assert len(trace.steps()) == steps and not state.attached and stayed < 50
        assert len({row.kernels for row in trace.steps() if row.kernels is not None}) == 1
        # CUPTI itself leaks 76 kB each time that it is attached.
        assert sizes[999] - sizes[199] < 800 * 0.1
        """,
        timeout=280,
    )
