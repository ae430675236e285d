import subprocess
import sys
from pathlib import Path

RECORDING = Path(__file__).parents[1] / "notebooks" / "recordings" / "h100_tour.json.gz"


def test_a_reader_that_stops_early_causes_no_traceback():
    command = [sys.executable, "-m", "gpuprof_ext", "summary", RECORDING, "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)
