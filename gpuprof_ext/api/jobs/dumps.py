"""From a folder of flight-recorder dumps to their diagnosis."""

import os
import re

from ...analysis.hangs.diagnosis import Hang, diagnose
from ...formats.files.folders import File, files_in
from ...formats.files.storage import Location
from ...formats.flight_recorder import read_dump
from ...model.errors import TraceFileError
from ...model.flight import Dump

# A dump does not hold its rank. torch appends it to the name.
_RANK = re.compile(r"(?<!\d)(\d{1,6})(\.(json|pickle|pkl|pt|bin|dump))?$")


def diagnose_folder(folder: Location) -> Hang:
    files: dict[int, File] = {}
    dumps: list[Dump] = []
    damaged: dict[int, str] = {}
    warnings: list[str] = []
    for file in files_in(folder, _RANK):
        if not (number := _RANK.search(file.name)):
            continue
        rank = int(number[1])
        try:
            dump = read_dump(file.path, rank)
        except TraceFileError as error:
            damaged[rank] = "its file is damaged"
            warnings.append(str(error))
            continue
        if rank not in files:
            files[rank] = file
            dumps.append(dump)
        elif file.name.partition(".")[0] != files[rank].name.partition(".")[0]:
            pattern = file.path.replace(file.name, _RANK.sub("*", file.name))
            raise TraceFileError(
                f"Rank {rank} has two dumps, {files[rank].name} and {file.name}. "
                f"Choose one set with a pattern, such as '{pattern}'."
            )
    if not dumps:
        raise TraceFileError(
            warnings[0]
            if warnings
            else f"{os.fspath(folder)} holds no flight-recorder dump: a dump's name ends in its rank."
        )
    return diagnose(dumps, damaged, warnings)
