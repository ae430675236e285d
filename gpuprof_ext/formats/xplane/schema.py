"""The fields of XLA's xplane.proto that are read.

Generated code would tie us to some releases of protobuf, and TensorFlow and Colab choose that release.
"""

from functools import cache
from typing import Any

from google.protobuf import descriptor_pb2, message_factory

# Number, name and type; * marks a repeated field. A map is a list of entries, and text may be unsound UTF-8.
# Planes and lines stay bytes until their turn, which saves most of the memory.
_MESSAGES = {
    "Space": "1 planes *bytes, 2 errors *bytes, 3 warnings *bytes, 4 hostnames *bytes",
    "Plane": "2 name bytes, 3 lines *bytes, 4 event_types *Entry, 5 stat_types *StatEntry, 6 stats *Stat",
    "Line": "1 id int64, 10 display_id int64, 2 name bytes, 11 display_name bytes, 3 timestamp_ns int64, "
    "4 events *Event",
    "Event": "1 type int64, 2 offset_ps int64, 5 occurrences int64, 3 duration_ps int64, 4 stats *Stat",
    "Stat": "1 type int64, 2 real double, 3 unsigned uint64, 4 signed int64, 5 text bytes, 7 ref uint64",
    "Entry": "1 key int64, 2 value EventType",
    "EventType": "2 name bytes, 4 display_name bytes, 5 stats *Stat",
    "StatEntry": "1 key int64, 2 value StatType",
    "StatType": "2 name bytes",
}


@cache
def messages() -> dict[str, Any]:
    file, kinds = descriptor_pb2.FileDescriptorProto(), descriptor_pb2.FieldDescriptorProto
    # TensorFlow may have registered its own file by now.
    file.name, file.package = "gpuprof_xplane.proto", "gpuprof"
    for title, fields in _MESSAGES.items():
        described = file.message_type.add(name=title)
        for number, name, kind in map(str.split, fields.split(",")):
            label = kinds.LABEL_REPEATED if kind.startswith("*") else kinds.LABEL_OPTIONAL
            field = described.field.add(number=int(number), name=name, label=label)
            if (kind := kind.lstrip("*")) in _MESSAGES:
                field.type, field.type_name = kinds.TYPE_MESSAGE, f".gpuprof.{kind}"
            else:
                field.type = getattr(kinds, f"TYPE_{kind.upper()}")
    return {name.rpartition(".")[2]: each for name, each in message_factory.GetMessages([file]).items()}
