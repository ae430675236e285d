"""A stand-in for dcgmi. It prints as DCGM's dcgmi/DeviceMonitor.cpp does, and gets its figure from a file."""

import itertools
import os
import sys
import time
from pathlib import Path

BEHAVIOUR = os.environ["DCGMI_BEHAVIOUR"]
FOLDER = Path(__file__).parent
RULE = "+--------+" + "-" * 70 + "+"


def discovery():
    print(f"2 GPUs found.\n{RULE}\n| GPU ID | {'Device Information':69}|\n{RULE}")
    for number, uuid in enumerate(("GPU-bbbb1111-1111", "GPU-aaaa0000-0000")):
        print(f"| {number:<7}| {'Name: Stand-in GPU':69}|")
        print(f"|        | {f'PCI Bus ID: 00000000:1{number}:00.0':69}|")
        print(f"|        | {f'Device UUID: {uuid}':69}|\n{RULE}")
    print("0 NvSwitches found.\n+-----------+\n| Switch ID |\n+-----------+\n+-----------+")


def row(entity, number, *values):
    print(f"{entity:>8} {number}" + "".join(f" {value:>7}" for value in values))


def dmon(delay_ms):
    for count in itertools.count():
        if count % 15 == 0:
            print(f"\n#{'Entity':>7}   FBTTL   FBFRE   FBUSD   FBRSV\n{'Id':>8}")
        used = (FOLDER / "used").read_text()
        if used == "crash":
            print("Error getting values information.Return: Host engine connection invalid/disconnected")
            sys.exit(1)
        if count == 0:
            used = "N/A"
        row("GPU", 0, 81920, 81413, 7, 500)
        row("GPU", 1, 81920, 80420, used, 500)
        row("GPU-I", 1, 10240, 10000, 240, 0)
        sys.stdout.flush()
        time.sleep(delay_ms / 1000)


if BEHAVIOUR == "no host engine":
    sys.exit("Error: unable to establish a connection to the specified host: localhost")
elif sys.argv[1:] == ["discovery", "-l"]:
    discovery()
else:
    assert sys.argv[1:5] == ["dmon", "-e", "250,251,252,253", "-d"]
    try:
        time.sleep(60) if BEHAVIOUR == "silent" else dmon(int(sys.argv[5]))
    except KeyboardInterrupt:
        print("\ndmon was stopped due to receiving a signal.")
        (FOLDER / "stopped").touch()
