"""Whatever a client sends, the pool answers it or hangs up, and goes on serving the others."""

import contextlib
import ctypes
import io
import socket

import msgpack
import numpy as np
import pytest
import zmq
from hypothesis import given, settings
from hypothesis import strategies as st

from tests import models
from tests.models import rows
from tests.pool.serving import PATIENCE, assert_right, hooked, segments, until
from trtpool import linux, protocol
from trtpool.channel import Channel
from trtpool.protocol import ANSWER, CANCEL, DONE, DROP, FAILED, HELLO, RELOAD, SEGMENT, STATUS, SUBMIT
from trtpool.supervisor.router import ASIDE_BYTES, TURNS_ASIDE
from trtpool.tensors import Layout

X = np.ones((1, 4), np.float32)
GOOD = (SUBMIT, 1, "m", Layout.of({"x": X}).wire, X.tobytes(), None, None, 0)
LAST = 123456789


@pytest.fixture(scope="module")
def pool(serve_for_module, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    entries = {
        "m": hooked(folder),
        "any": models.entry(folder, "affine", before="builtins:dict"),
        "pictures": models.entry(folder, "wide", image={"size": [8, 8]}),
    }
    pool = serve_for_module(
        models=entries, listen=["ipc://pool.sock", "tcp://127.0.0.1:0"], limits={"job_bytes": 1 << 20}
    )
    pool.targets = {Ipc: str(pool.folder / "pool.sock"), Tcp: pool.tcp}
    return pool


class Raw:
    """A connection with no client library in the way."""

    def __init__(self):
        self._unpacker = msgpack.Unpacker(use_list=False)

    def send(self, *message, attachment=None):
        self.write(msgpack.packb(message), attachment)

    def expect(self, *kinds):
        while True:
            for message in self._unpacker:
                if message[0] in kinds:
                    return message
            self._unpacker.feed(self.read())

    def greet(self):
        """Returns the first segment number."""
        self.send(HELLO, protocol.VERSION)
        return self.expect(protocol.WELCOME)[1]


class Ipc(Raw):
    def __init__(self, path):
        super().__init__()
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.connect(path)
        self.socket.settimeout(PATIENCE)
        self.close = self.socket.close

    def write(self, data, attachment=None):
        with contextlib.suppress(ConnectionError):  # The pool has hung up, and said why.
            if attachment:
                socket.send_fds(self.socket, [data], [attachment.fileno()])
            else:
                self.socket.sendall(data)

    def read(self):
        if data := self.socket.recv(1 << 16):
            return data
        raise ConnectionResetError


class Tcp(Raw):
    def __init__(self, address):
        super().__init__()
        self.socket = zmq.Context.instance().socket(zmq.DEALER)
        self.socket.linger, self.socket.rcvtimeo = 0, PATIENCE * 1000
        self.socket.connect(address)
        self.close = self.socket.close

    def write(self, data, attachment=None):
        self.socket.send_multipart([data] if attachment is None else [data, attachment])

    def read(self):
        return self.socket.recv_multipart()[0]


def connect(pool, kind):
    return contextlib.closing(kind(pool.targets[kind]))


def assert_unharmed(pool):
    assert_right(pool.client.submit(x := rows(1), model="m"), x)
    assert pool.client.status()["restarts"] == 0


def changed(**fields):
    names = ("kind", "id", "model", "layout", "data", "result", "timeout", "priority")
    return tuple((dict(zip(names, GOOD, strict=True)) | fields).values())


NUMBERS = st.integers(-2, 20) | st.sampled_from([64, 1 << 24, 1 << 32, (1 << 64) - 1, -(1 << 63)])
ATOMS = st.none() | st.booleans() | NUMBERS | st.floats() | st.text(max_size=4) | st.binary(max_size=20)
VALUES = st.recursive(
    ATOMS, lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=2), inner, max_size=1)
)
TENSORS = st.tuples(
    st.sampled_from(["x", "x", "y", ""]),
    st.sampled_from(["float32", "int64", "bool", "U3", "U0", "object"]),
    st.sampled_from([(1, 4), (0, 4), (2, 4), ()]) | st.lists(NUMBERS, max_size=3),
)
JOBS = st.builds(
    changed,
    id=st.integers(0, 9),
    model=st.sampled_from(["m", "any", "pictures", "../m"]),
    layout=st.lists(TENSORS, max_size=2).map(msgpack.packb),
    data=st.lists(NUMBERS, min_size=8, max_size=8).map(
        lambda ns: b"".join((n % 2**64).to_bytes(8, "little") for n in ns)
    ),
)
MUTANTS = st.builds(lambda at, value: (*GOOD[:at], value, *GOOD[at + 1 :]), st.integers(1, 8), VALUES)
OTHERS = st.builds(
    lambda *parts: parts, st.sampled_from([HELLO, CANCEL, STATUS, SEGMENT, DROP, DONE]), VALUES
)


@pytest.mark.parametrize("kind", [Ipc, Tcp])
@settings(max_examples=200)
@given(messages=st.lists(JOBS | JOBS | MUTANTS | OTHERS, min_size=1, max_size=3))
def test_fuzzed_messages_each_get_an_answer(pool, kind, messages):
    with connect(pool, kind) as raw:
        raw.greet()
        for message in messages:
            raw.send(*message)
            if raw.expect(DONE, FAILED, ANSWER)[:2] == (FAILED, None):
                break
    assert_unharmed(pool)


@pytest.mark.parametrize("kind", [Ipc, Tcp])
@settings(max_examples=200)
@given(at=st.integers(0, 50), cut=st.integers(0, 3), noise=st.binary(min_size=1, max_size=12))
def test_fuzzed_bytes_harm_nobody(pool, kind, at, cut, noise):
    good = msgpack.packb(GOOD)
    with connect(pool, kind) as raw:
        raw.greet()
        raw.write(good[:at] + noise + good[at + cut :])
        if kind is Tcp:
            raw.send(STATUS, LAST)
            raw.expect(ANSWER, FAILED)
    assert_unharmed(pool)


@pytest.mark.parametrize("kind", [Ipc, Tcp])
@pytest.mark.parametrize(
    ("greet", "data", "reason"),
    [
        (False, msgpack.packb((HELLO, protocol.VERSION + 1)), "install the same trtpool"),
        (False, msgpack.packb(GOOD), "must begin with HELLO"),
        (True, msgpack.packb(changed(data=bytes(900_000))), "longer than"),
        (True, b"\x91" * 5000, "not valid"),
        (True, b"\xdd\xff\xff\xff\xff", "not valid"),
        (True, msgpack.packb(changed(data=b"short")), "brought 5"),
        (True, msgpack.packb(changed(model="/etc/model.onnx")), "there is no '/etc/model.onnx'"),
        (True, msgpack.packb(changed(layout=msgpack.packb([("x", "object", (1,))]))), "not supported"),
        (True, msgpack.packb(changed(priority=1000)), "priority"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_says_why(pool, kind, greet, data, reason):
    with connect(pool, kind) as raw:
        if greet:
            raw.greet()
        raw.write(data)
        assert reason in raw.expect(FAILED)[3]
    assert_unharmed(pool)


def test_tcp_clients_cannot_reload_or_exceed_the_job_size(pool):
    with connect(pool, Tcp) as raw:
        raw.greet()
        raw.send(RELOAD, 1)
        assert "only over an ipc://" in raw.expect(FAILED)[3]
        raw.send(*changed(result=1 << 40))
        assert "limits.job_bytes" in raw.expect(FAILED)[3]
        raw.send(*changed(data=None), attachment=X.tobytes())
        assert np.frombuffer(raw.expect(DONE)[3], np.float32).tolist() == [3] * 4


def test_large_payloads_over_tcp_keep_their_order_and_leave_nothing_behind(serve):
    pool = serve(listen=["ipc://pool.sock", "tcp://127.0.0.1:0"], lanes=1)
    large, held = rows(ASIDE_BYTES // 16), pool.hold()
    job = {"layout": Layout.of({"x": large}).wire, "data": None}
    with contextlib.closing(Tcp(pool.tcp)) as raw:
        raw.greet()
        for number in range(3 * TURNS_ASIDE):
            raw.send(*changed(id=number, model="m" if number % 2 else "none", **job), attachment=large)
            raw.send(CANCEL, number, False)
        refusals = dict(raw.expect(FAILED)[1::2] for _ in range(3 * TURNS_ASIDE))
        assert all(("cancelled" if n % 2 else "no 'none'") in refusals[n] for n in range(3 * TURNS_ASIDE))
        for _ in range(TURNS_ASIDE):  # The first has the client expelled while the others are being copied.
            raw.send(*changed(priority=1000, **job), attachment=large)
        assert raw.expect(FAILED)[1] is None
    held.finish()
    until(lambda: not segments(pool.process.pid))
    assert_unharmed(pool)


def test_a_client_reaches_only_its_own_memory(pool):
    with connect(pool, Ipc) as owner, linux.create_memory(4096) as memory:
        theirs = owner.greet()
        owner.send(SEGMENT, theirs, attachment=memory)
        owner.send(*changed(data=(theirs, 0, 16)))
        assert owner.expect(DONE, FAILED)[0] == DONE
        for message in [
            lambda own: changed(data=(theirs, 0, 16)),
            lambda own: changed(result=(theirs, 0, 16)),
            lambda own: changed(data=(own, 4096, 16)),
            lambda own: changed(data=(own, -64, 16)),
            lambda own: changed(data=(own, 1, 16)),
            lambda own: changed(result=(own, 64, -16)),
            lambda own: (DROP, theirs),
            lambda own: (SEGMENT, own + 1),
        ]:
            with connect(pool, Ipc) as raw:
                own = raw.greet()
                raw.send(SEGMENT, own, attachment=memory)
                raw.send(*message(own))
                assert raw.expect(DONE, FAILED)[:3] == (FAILED, None, "ProtocolError")
    assert_unharmed(pool)


def test_memory_that_could_shrink_under_a_worker_is_refused(pool):
    with io.FileIO(ctypes.CDLL(None).memfd_create(b"unsealed", 0), "r+") as file, connect(pool, Ipc) as raw:
        file.truncate(4096)
        raw.send(SEGMENT, raw.greet(), attachment=file)
        assert "sealed" in raw.expect(FAILED)[3]


@given(messages=st.lists(st.tuples(NUMBERS, st.binary())), step=st.integers(1, 9))
def test_messages_survive_being_cut_anywhere(messages, step):
    ours, theirs = socket.socketpair()
    data, received = b"".join(map(msgpack.packb, messages)), []
    with ours, contextlib.closing(Channel(theirs, trusted=False)) as channel:
        for start in range(0, len(data), step):
            ours.sendall(data[start : start + step])
            received += channel.receive()
    assert received == messages
