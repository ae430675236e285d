"""Local paths and fsspec URLs: filling in their names, opening them, and writing them whole or not at all."""

import os
import posixpath
import re
import shutil
import socket
import tempfile
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from glob import escape
from typing import IO, Any

from ...model.errors import TraceFileError
from ...model.provenance import Process

Location = str | os.PathLike[str]

_URL = re.compile(r"[A-Za-z][\w+.-]+(::.*?)?://")
# Windows writes file:///C:/folder for C:/folder.
_FILE_SCHEME = re.compile(r"^file://(/(?=[A-Za-z]:))?" if os.name == "nt" else "^file://")
_PLACEHOLDER = re.compile(r"\{(rank|pid|host)\}")
_WEB = ("http://", "https://")
_SILENCE_SECONDS = 60
_EXTRAS = {"s3": "s3fs", "gs": "gcsfs", "gcs": "gcsfs", "http": "aiohttp", "https": "aiohttp"}


def is_url(path: str) -> bool:
    return bool(_URL.match(path))


def locate(path: Location) -> str:
    """A URL, or a local path with ``~`` and ``file://`` resolved."""
    return os.path.expanduser(_FILE_SCHEME.sub("", os.fspath(path)))


def expand(path: Location, processes: Sequence[Process] = ()) -> str:
    """Fill in {rank}, {pid} and {host}: from the traced process if there is just one, else from this one."""
    traced = processes[0] if len(processes) == 1 else Process()
    rank = os.environ.get("RANK", os.environ.get("SLURM_PROCID", "0")) if traced.rank is None else traced.rank
    values = {"rank": rank, "pid": traced.pid or os.getpid(), "host": traced.host or socket.gethostname()}
    # A host name comes from a file, and must not lead out of the folder.
    return _PLACEHOLDER.sub(lambda match: re.sub(r"[^\w.-]|^\.", "_", str(values[match[1]])), locate(path))


def matching(path: Location) -> list[str]:
    """The files that a name stands for: with {rank}, {pid} or {host} in it, those of every process."""
    path = locate(path)
    if not _PLACEHOLDER.search(path) or os.path.exists(path):
        return [path]
    with _explained(f"Cannot read {path}"):
        filesystem, inner = filesystem_of(path)
        found = filesystem.glob(_PLACEHOLDER.sub("*", escape(inner)))
    parts = enumerate(_PLACEHOLDER.split(inner))
    exact = "".join(
        (".+" if part == "host" else r"\d+") if odd % 2 else re.escape(part) for odd, part in parts
    )
    found = sorted((name for name in found if re.fullmatch(exact, name)), key=lambda name: (len(name), name))
    if not found:
        raise TraceFileError(f"Cannot read {path}: no file has such a name.")
    return [beside(path, inner, name) for name in found]


def innermost(path: str) -> str:
    """The link that names the file in a chain of URLs: ``zip://a.json`` of ``zip://a.json::s3://b/c.zip``."""
    return next(link for link in path.split("::") if "://" in link) if is_url(path) else path


def beside(path: str, inner: str, name: str) -> str:
    """How to open `name`, listed on the filesystem that knows `path` as `inner`.

    It keeps the rest of the URL, which fsspec's own names lack: the archive, or a server's host and user.
    """
    if not is_url(path):
        return name
    link = innermost(path)
    scheme, _, address = link.partition("://")
    server, found, options = address.rpartition(inner.strip("/")) if inner.strip("/") else (address, "/", "")
    if not found:
        # The filesystem has made a relative path absolute.
        return path.replace(link, f"{scheme}://{name}", 1)
    server += "/" if server and not server.endswith("/") else ""
    return path.replace(link, f"{scheme}://{server}{name.lstrip('/')}{options.lstrip('/')}", 1)


def filesystem_of(path: str) -> tuple[Any, str]:
    """The fsspec filesystem of a path or URL, and the path within it."""
    import fsspec

    try:
        filesystem, inner = fsspec.core.url_to_fs(path, **_web_options() if path.startswith(_WEB) else {})
    except ImportError as error:
        package = _EXTRAS.get(path.partition("://")[0])
        remedy = f"its storage needs a package: pip install {package}" if package else str(error)
        raise TraceFileError(f"Cannot use {path}: {remedy}") from None
    except ValueError as error:
        raise TraceFileError(f"Cannot use {path}: {error}.") from None
    return filesystem, inner


@contextmanager
def reading(path: Location) -> Iterator[tuple[Callable[[int], bytes], int]]:
    """The open file's `read`, and its size, which is 0 if unknown."""
    path = locate(path)
    failure = f"Cannot read {path}"
    if is_url(path):
        with _explained(failure):
            filesystem, inner = filesystem_of(path)
            remote = _stream(filesystem, inner) if path.startswith(_WEB) else filesystem.open(inner, "rb")
        with remote:
            # A back end's errors may be of any type, and must be told from those of the code that reads.
            yield _explained(failure)(partial(_read_fully, remote)), getattr(remote, "size", 0) or 0
        return
    if "\0" in path:
        raise TraceFileError(f"Cannot read {path!r}: that is not a file name.")
    if os.path.isdir(path):
        raise TraceFileError(f"{failure}: it is a folder. Give one of its files, or use `gpuprof ranks`.")
    with _explained(failure, OSError), open(path, "rb") as file:
        yield file.read, os.fstat(file.fileno()).st_size


def _web_options() -> dict[str, Any]:
    """A download may take any time, but may not fall silent."""
    from aiohttp import ClientTimeout

    patience = ClientTimeout(total=None, sock_connect=_SILENCE_SECONDS, sock_read=_SILENCE_SECONDS)
    return {"client_kwargs": {"timeout": patience}}


def _stream(filesystem: Any, url: str) -> Any:
    """In one request, since not every server has ranges."""
    stream = filesystem.open(url, "rb", block_size=0)
    stream.size = stream.r.content_length
    return stream


def _read_fully(file: IO[bytes], count: int) -> bytes:
    """A stream gives only what has arrived, which may be too little to tell a format by."""
    block = bytearray()
    while len(block) < count and (more := file.read(count - len(block))):
        block += more
    return bytes(block)


def check_writable(path: Location) -> None:
    """Refuse now what `writing` would refuse later. A URL's server is not asked."""
    path = locate(path)
    if is_url(path):
        with _explained(f"Cannot write {path}"):
            filesystem_of(path)
        if path.startswith(_WEB):
            raise TraceFileError(
                f"Cannot write {path}: web addresses are read-only. Use a path, s3:// or gs://."
            )
        return
    with _explained(f"Cannot write {path}", OSError):
        tempfile.NamedTemporaryFile(prefix=".gpuprof-", dir=os.path.dirname(_local_target(path))).close()


def writing(path: Location) -> AbstractContextManager[IO[bytes]]:
    """A binary file that takes the path's place only once the block has ended without an error."""
    path = locate(path)
    return _uploading(path) if is_url(path) else _replacing(path)


@contextmanager
def _replacing(path: str) -> Iterator[IO[bytes]]:
    with _explained(f"Cannot write {path}", OSError):
        target = _local_target(path)
        unfinished = os.path.join(os.path.dirname(target), _partial_name())
        try:
            with open(unfinished, "xb") as file:
                if os.path.exists(target):
                    shutil.copymode(target, unfinished)
                yield file
            os.replace(unfinished, target)
        finally:
            with suppress(OSError):
                os.unlink(unfinished)


@contextmanager
def _uploading(url: str) -> Iterator[IO[bytes]]:
    check_writable(url)
    filesystem, inner = filesystem_of(url)
    with _explained(f"Cannot write {url}", OSError):
        folder = tempfile.mkdtemp(prefix="gpuprof-")
    local = os.path.join(folder, inner.rpartition("/")[2] or "trace")
    with ExitStack() as cleanup:
        cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
        with _replacing(local) as file:
            yield file
        try:
            _upload(filesystem, local, inner)
        except Exception as error:
            cleanup.pop_all()
            failure = f"Cannot upload to {url}: {_cause(error)}"
            raise TraceFileError(f"{failure}. The file is kept at {local}") from error


def _upload(filesystem: Any, local: str, inner: str) -> None:
    # Object stores show an object only when it is whole, and there a rename would be a second copy.
    if filesystem.async_impl:
        filesystem.put_file(local, inner)
        return
    unfinished = posixpath.join(posixpath.dirname(inner), _partial_name())
    try:
        filesystem.put_file(local, unfinished)
        filesystem.mv(unfinished, inner)
    except BaseException:
        with suppress(Exception):
            filesystem.rm_file(unfinished)
        raise


def _local_target(path: str) -> str:
    """The file to replace: that behind a link, and never a folder, a device or a read-only file."""
    if "\0" in path:
        raise TraceFileError(f"Cannot write {path!r}: that is not a file name.")
    target = os.path.realpath(path)
    if not os.path.isdir(folder := os.path.dirname(target)):
        raise TraceFileError(f"Cannot write {path}: the folder {folder} does not exist. Create it first.")
    try:
        os.stat(target)
    except FileNotFoundError:
        return target
    if not os.path.isfile(target):
        raise TraceFileError(f"Cannot write {path}: it is a folder or a device. Give a file's name.")
    if not os.access(target, os.W_OK):
        raise TraceFileError(f"Cannot write {path}: the file is read-only. Choose another name.")
    return target


def _partial_name() -> str:
    return f".gpuprof-{uuid.uuid4().hex[:12]}.partial"


@contextmanager
def _explained(failure: str, errors: type[Exception] = Exception) -> Iterator[None]:
    try:
        yield
    except TraceFileError:
        raise
    except errors as error:
        raise TraceFileError(f"{failure}: {_cause(error)}.") from error


def _cause(error: Exception) -> str:
    if isinstance(error, FileNotFoundError) and not error.strerror:
        return "no such file, folder or bucket"
    cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
    return cause.rstrip(".")
