"""A faulty client gets an error or loses its connection, and harms nobody else."""

import contextlib
import os
import random
import resource

import msgspec
import numpy as np
import pytest
import zmq
from daemons import until, write
from hypothesis import given, settings
from hypothesis import strategies as st
from processes import figure, ids, is_epoch, segments, shuffled

import h5prefetch
from h5prefetch.errors import DaemonError, UsageError
from h5prefetch.model.selection import Span, View
from h5prefetch.wire import protocol
from h5prefetch.wire.connection import Connection

COUNTS = [0, 0, 1, 1, 2, 3, 64, 1 << 20, 1 << 31, 1 << 32, 1 << 40, 1 << 62]
AMOUNTS = [0.0, 5e-324, 1e-9, 0.5, 1.0, 4096.0, 1e12, float(1 << 62)]
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 1 << 63) | st.floats() | st.binary() | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)


@st.composite
def near_requests(draw):
    kind = draw(st.sampled_from(protocol.Request.__args__))
    names = st.sampled_from([*kind.__struct_fields__, "other"])
    return protocol.encode({"type": kind.__name__, **draw(st.dictionaries(names, VALUES))})


@settings(max_examples=60)
@given(st.binary() | VALUES.map(protocol.encode) | near_requests(), st.none() | st.integers(0, 40))
def test_the_decoder_gives_a_request_or_a_refusal(data, cut):
    with contextlib.suppress(UsageError):
        assert isinstance(protocol.decode_request(data[:cut]), protocol.Request)


@pytest.fixture
def connection(daemon, dealers):
    with contextlib.closing(Connection(daemon.socket)) as connection:
        yield connection


@pytest.fixture
def dealer(connection, dealers):
    """The connection's own socket, for what `send` would refuse."""
    return dealers[-1]


@pytest.mark.parametrize(
    ("frames", "complaint"),
    [
        ([b""], "cannot read"),
        ([b"\x91" * 100_000], "cannot read"),
        ([b"\x81\xa4type\xa5Shout"], "cannot read"),
        ([protocol.encode(protocol.Done())], "cannot read"),
        ([protocol.encode(protocol.Step(-1))], "cannot read"),
        ([b"two", b"frames"], "not a client"),
        ([protocol.encode(protocol.Attach(99))], "protocol 99"),
        ([protocol.encode(protocol.Step(0))], "Open first"),
        ([protocol.encode(protocol.Verify())], "Open first"),
        ([protocol.encode(protocol.Describe(protocol.Lookup((b"a",), (b"x",), b"/")))], "absolute"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_message_is_answered_with_the_reason(connection, dealer, frames, complaint):
    dealer.send_multipart(frames)
    assert complaint in connection.receive(60).failure.message
    connection.request(protocol.GetStatus(), protocol.Report)


def test_without_a_token_nothing_is_served(daemon):
    with zmq.Context() as context, context.socket(zmq.DEALER) as dealer:
        dealer.connect(f"ipc://{daemon.socket}")
        dealer.send(protocol.encode(protocol.GetStatus()))
        assert "not a client" in protocol.decode_reply(dealer.recv()).failure.message


def test_a_client_of_another_version_is_told_what_to_install(daemon, id_path, monkeypatch):
    monkeypatch.setattr(protocol, "VERSION", protocol.VERSION + 1)
    with pytest.raises(DaemonError, match="same h5prefetch release"):
        shuffled(id_path)


def test_an_oversized_message_drops_the_connection_unread(daemon, dealer):
    before = figure(daemon.process.pid, "VmHWM")
    with dealer.get_monitor_socket(zmq.EVENT_DISCONNECTED) as monitor:
        dealer.send(np.zeros(protocol.MAX_MESSAGE_BYTES + 1, "u1"), copy=False)
        assert monitor.poll(60_000)
        dealer.disable_monitor()
    assert figure(daemon.process.pid, "VmHWM") - before < 16 << 20
    assert daemon.status()


def test_too_many_fields_are_refused(daemon, id_path):
    with pytest.raises(ValueError, match=f"limit is {protocol.MAX_FIELDS}"):
        h5prefetch.Dataset(id_path, ("y",) * (protocol.MAX_FIELDS + 1))


def test_a_client_past_the_limit_is_refused_until_another_leaves(start_daemon):
    daemon = start_daemon(preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128)))
    with contextlib.ExitStack() as stack, pytest.raises(DaemonError, match="its limit"):
        [stack.callback(Connection(daemon.socket).close) for _ in range(128)]
    until(daemon.answers)


class Nonsense:
    """Requests of the right types, each a few changes away from one that makes sense."""

    def __init__(self, seed, path, connection):
        self.random, self.connection = random.Random(seed), connection
        self.files, self.number = (os.fsencode(path),), 0

    def usually(self, value, others, chance=0.15):
        return self.random.choice(others) if self.random.random() < chance else value

    def field(self):
        name = self.random.choice([b"gzip", b"plain", b"large", b"text", b"empty", b"none"])
        lookup = protocol.Lookup(self.files, (name,), b"/")
        found = self.connection.request(protocol.Describe(lookup), protocol.Described)
        picks = [(0,), (Span(0, 0),), (Span(step=0),), (Span(1 << 62, -1, -7),), ((),), (None,) * 2]
        view = View(
            self.usually((0,), [(), (1,), (0, 1), (0, 0), (9,)]),
            self.usually((), picks),
            self.usually(found.kinds[0].dtype, ["<f8", "|O", "|V0", "|S0", "|V2000000000", "?"]),
        )
        sizes = self.usually(1, COUNTS[2:10]), self.usually(64.0, AMOUNTS, 0.3)
        flags = [self.random.random() < 0.3 for _ in range(3)]
        return protocol.FieldSpec(
            self.usually(0, [1], 0.02), (name,), found.digest, view, *sizes, *flags
        )

    def open(self):
        self.fields = [self.field() for _ in range(self.usually(1, [0, 2, 3], 0.4))]
        return protocol.Open(
            [self.files],
            b"/",
            self.fields,
            planned=self.usually(True, [False]),
            batch_samples=self.usually(4, COUNTS[2:11]),
            epoch_samples=self.usually(None, COUNTS, 0.5),
            span=self.usually(None, COUNTS, 0.3),
            hold=self.usually(2, [1, 1024]),
        )

    def items(self, field, count):
        def number(usual):
            return self.usually(usual, [-1, -(1 << 63), (1 << 63) - 1, -(1 << 40), *COUNTS], 0.03)

        rank, numbers = len(field.view.axes), []
        for _ in range(self.usually(count, [0, 1, 50])):
            row = self.random.randrange(64)
            numbers += [0, *[row] * rank, *[row + 2] * rank] if field.boxes else [row]
        data = np.array(list(map(number, numbers)), np.int64).tobytes()
        return protocol.Items(self.usually(8, [4], 0.05), data[: self.usually(None, [-1], 0.02)])

    def plan(self):
        self.number = min(self.number + 1, 1 << 62)
        fields = [self.items(field, 4) for field in self.usually(self.fields, [[]], 0.02)]
        samples, batches = self.usually(4, COUNTS, 0.3), self.usually(1, COUNTS)
        return protocol.SlotPlan(
            self.usually(self.number - 1, COUNTS, 0.05), samples, batches, fields
        )

    def request(self):
        if self.random.random() < 0.15:
            self.number = self.usually(self.number, COUNTS, 0.5)
            return protocol.Restart(self.number)
        seconds = [self.usually(0.01, AMOUNTS, 0.3) for _ in range(2)]
        step = protocol.Step(
            self.usually(max(0, self.number - 2), COUNTS),
            [max(0, self.number - self.random.randrange(6)) for _ in range(3)],
            [self.plan() for _ in range(self.random.randrange(4))],
            self.usually(None, [self.number, *COUNTS]),
            *seconds,
        )
        return self.usually(step, [protocol.Verify(), protocol.GetStats(*seconds)], 0.1)


def play(seed, path, socket):
    with contextlib.closing(Connection(socket)) as connection:
        nonsense = Nonsense(seed, path, connection)
        connection.send(nonsense.open())
        while not isinstance(reply := connection.receive(60), protocol.Opened | protocol.Failed):
            assert reply is not None
        opened, replies = isinstance(reply, protocol.Opened), [reply]
        for _ in range(12 * opened):
            connection.send(nonsense.request())
            connection.send(protocol.GetStatus())
            while not isinstance(reply := connection.receive(60), protocol.Report):
                assert reply is not None
                replies.append(reply)
            assert reply.status.host_bytes_used <= reply.status.host_bytes_limit
            msgspec.json.encode(reply.status)
    assert "internal error" not in str(replies), seed
    return sum(isinstance(reply, protocol.Ready) for reply in replies)


def test_senseless_requests_harm_neither_the_daemon_nor_a_neighbour(start_daemon, tmp_path):
    daemon, rows = start_daemon("8MiB"), np.arange(4096)
    path = write(
        tmp_path / "a.h5",
        x=(rows[:, None].repeat(8, 1), {"chunks": (64, 8), "compression": "gzip"}),
        y=rows,
        gzip=(np.ones((4096, 1024), "i4"), {"chunks": (16, 512), "compression": "gzip"}),
        plain=np.ones((64, 64), "i2"),
        large=np.ones((64, 1 << 16), "u1"),
        text=np.array([b"word"] * 64, object),
        empty=np.ones((64, 0)),
        none=np.ones((0, 4)),
    )
    neighbour, found, served = iter(shuffled(path, 8)), [], 0
    for seed in range(300):
        served += play(seed, path, daemon.socket)
        found += ids([next(neighbour)])
    assert served > 100
    assert is_epoch(found + ids(neighbour))
    del neighbour
    until(lambda: not segments(daemon.process.pid) and daemon.status()["window_bytes"] == 0)
    assert figure(daemon.process.pid, "VmHWM") < 160 << 20
