"""Values survive a checkpoint's encoding, and a stranger's checkpoint runs no code."""

import datetime
import io
import itertools
import os
import pickle
import random
import subprocess
import tempfile
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from pathlib import Path

import numpy as np
import pytest
import torch

import hvdrl
from hvdrl.resume import blocks, codes, format1, replay
from hvdrl.resume.decoder import Decoder, Source
from hvdrl.resume.encoder import Encoder
from hvdrl.resume.states import Pickled
from tests.resume.support import moved

FOREIGN = Source("theirs", blocks.Stored(), trusted=False)


def value(draw, depth):
    shape = [draw.choice([0, 1, 2, 30]) for _ in range(draw.randrange(3))]
    numbers = np.random.default_rng(draw.randrange(99)).normal(size=shape) * 9
    leaves = [
        *(None, True, draw.getrandbits(128), draw.random(), "ü\0", draw.randbytes(draw.randrange(4)), 1j),
        *(np.asarray(numbers).astype(kind).T for kind in ("f2", ">f8", "i8", "?", "U3", object, "i2,f4")),
        *(np.float32(draw.random()), np.str_(""), torch.tensor(numbers).bfloat16(), torch.arange(9)[1::4]),
        *(
            torch.Size(shape),
            torch.half,
            np.dtype("u1"),
            range(1, 9, 2),
            Path("a b"),
            datetime.date(2020, 1, 2),
        ),
        *(torch.nn.Parameter(torch.ones(2)), torch.distributions.Normal(0.0, 1.0), bytearray(b"ab")),
    ]
    if not depth:
        return draw.choice(leaves)
    items = [value(draw, draw.randrange(depth)) for _ in range(draw.randrange(4))]
    keyed = {(number, "@"): item for number, item in enumerate(items)}
    mappings = [keyed, OrderedDict(keyed), defaultdict(list, keyed), Counter(shape)]
    return draw.choice([items, tuple(items), ("@", *items), deque(items, 5), frozenset(shape[:1]), *mappings])


def through_a_file(original, folder):
    wanted, pack = blocks.Wanted(), folder / "one.pack"
    encoder = Encoder(wanted)
    code, records = codes.loads(codes.dumps((encoder.attempt(original), encoder.records)))
    pack.write_bytes(b"".join(map(bytes, blocks.Packs().advance(wanted, pack.name)[1])))
    return Decoder(records, FOREIGN._replace(stored=blocks.Stored([pack] * bool(wanted.new))), None).value(
        code
    )


@pytest.mark.parametrize("seed", range(5))
def test_values_come_back_as_they_were(seed, tmp_path):
    draw = random.Random(seed)
    for _ in range(40):
        original = value(draw, 3)
        assert repr(through_a_file(original, tmp_path)) == repr(original)


Step = namedtuple("Step", "before after action reward")


def transitions(draw, count):
    """Each observation is in two of them. Some are blank, views, or missing."""
    numbers = np.random.default_rng(draw.randrange(99))
    frames = list(numbers.integers(draw.choice([1, 9]), size=(count + 1, *draw.choice([(3,), (20, 20)]))))
    frames = [draw.choice([np.copy, np.copy, np.transpose])(frame.copy()) for frame in frames]
    for place in draw.choices(range(count), k=draw.choice([0, 9])):
        frames[place] = None
    rows = zip(
        frames, frames[1:], numbers.integers(4, size=count), numbers.random(count).tolist(), strict=False
    )
    return [Step(*row) for row in rows]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("shape", [tuple, list, Step._make, Step._asdict])
def test_a_long_replay_comes_back_with_its_shared_arrays(seed, shape, tmp_path):
    def fields(row):
        return list(row.values() if isinstance(row, dict) else row)

    def content(rows):
        return [(type(row), [(type(own), np.asarray(own).tolist()) for own in fields(row)]) for row in rows]

    steps = transitions(random.Random(seed), 600)
    original = deque(map(shape, steps), 700)
    first, queue, last = through_a_file([steps[0].before, original, steps[-1].after], tmp_path)
    assert (content(queue), queue.maxlen) == (content(original), 700)
    befores, afters, *_ = zip(*map(fields, queue), strict=True)
    assert all(one is other for one, other in zip([first, *afters], [*befores, last], strict=True))


def test_a_deque_of_frames_has_few_blocks_and_writes_only_those_that_changed():
    def new_bytes():
        Encoder(wanted := blocks.Wanted(stored)).attempt(queue)
        stored.update(wanted.new)
        return sum(part.nbytes for parts in wanted.new.values() for part in parts)

    draw, queue, stored = np.random.default_rng(0), deque(maxlen=8000), set()
    queue.extend((draw.random(1000), 0) for _ in range(8000))
    assert (new_bytes(), len(stored) < 200) == (64e6, True)
    queue.extend((draw.random(1000), 0) for _ in range(100))
    assert 0.8e6 <= new_bytes() < 8e6
    queue[4000][0][0] = -1
    assert (0 < new_bytes() < 8e6, new_bytes()) == (True, 0)


def test_views_and_cycles_stay_what_they_were(tmp_path):
    table, tensor, ring = np.arange(4000.0), torch.zeros(6), []
    ring.append(ring)
    table, half, tensor, row, ring = through_a_file(
        [table, table[2000:], tensor, tensor[2:4], ring], tmp_path
    )
    half[0] = row[0] = -1
    assert (table[2000], tensor[2].item(), ring[0] is ring) == (-1, -1, True)


@pytest.mark.parametrize(
    "records",
    [
        [(codes.PICKLE, "posix.mkdir", b"cposix\nmkdir\n(Vmade\ntR.")],
        [
            (
                codes.OBJECT,
                (codes.GLOBAL, "collections", "defaultdict"),
                (codes.GLOBAL, "os", "abort"),
                [],
                [],
                ([], []),
            )
        ],
        [(codes.OBJECT, (codes.GLOBAL, subprocess.__name__, "Popen"), None, [], [], None)],
        [
            (
                codes.OBJECT,
                (codes.GLOBAL, tempfile.__name__, "_TemporaryFileCloser"),
                None,
                ["name"],
                ["x"],
                None,
            )
        ],
        [
            (
                codes.OBJECT,
                (codes.GLOBAL, "builtins", "list"),
                None,
                [],
                [],
                [(codes.GLOBAL, "builtins", "eval")],
            )
        ],
    ],
)
def test_a_strangers_record_that_could_run_code_is_refused_by_name(records, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(
        hvdrl.CheckpointError, match=r"holds a \w+\.\w+, and loading that runs code.*trust_checkpoints"
    ):
        Decoder(records, FOREIGN, None).value((codes.NEW, 0))
    assert not os.listdir()


def test_pickled_code_is_not_run(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    with pytest.raises(pickle.UnpicklingError, match=r"posix\.mkdir"):
        codes.loads(pickle.dumps(MakesAFolder()))
    torch.save(MakesAFolder(), data := io.BytesIO(), pickle_protocol=4)
    with pytest.raises(hvdrl.CheckpointError, match=r"posix\.mkdir"):
        format1.write(Pickled(dict, print, ("tianshou.data",)), {"pickle": data.getvalue()}, FOREIGN)
    assert not (tmp_path / "made").exists()


def test_a_pickle_loads_only_for_the_user_who_wrote_it(folder, monkeypatch):
    def loop():
        ticket = itertools.count()
        for _ in hvdrl.resumable(3):
            next(ticket)
        return next(ticket)

    monkeypatch.chdir(folder)
    monkeypatch.setenv("HVDRL_TRACKING", "no")
    assert (
        hvdrl.distribute(loop, checkpoint_dir="0")()
        == hvdrl.distribute(loop, checkpoint_dir=moved("0", "1"))()
        == 3
    )
    monkeypatch.setenv("XDG_STATE_HOME", str(folder / "another user"))
    with pytest.raises(hvdrl.CheckpointError, match=r"holds a itertools\.count"):
        hvdrl.distribute(loop, checkpoint_dir=moved("1", "2"))()
    assert hvdrl.distribute(loop, checkpoint_dir=moved("2", "3"), trust_checkpoints=True)() == 3
    assert (folder / "another user/hvdrl/checkpoint-key").stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("seed", range(20))
def test_dealing_gives_each_transition_to_one_rank_and_drops_only_the_oldest(seed):
    draw = random.Random(seed)
    before, size = draw.randint(1, 7), draw.randint(1, 7)
    held = [[(rank, age) for age in range(draw.randrange(30))] for rank in range(before)]
    dealt = [
        [
            replay.Share(held[old], start, end).of(held[old])
            for old, start, end in replay.sources(rank, size, before)
        ]
        for rank in range(size)
    ]
    assert [row for parts in dealt for part in parts for row in part] == [row for own in held for row in own]
    kept = replay.Replay.newest(dealt[0], room := draw.randrange(1, 40))
    assert sum(map(len, kept)) == min(room, sum(map(len, dealt[0])))
    episodes = replay.Replay.newest_episodes(held, room, lambda row: 2)
    assert len(episodes) == min(room // 2, sum(map(len, held)))
    assert all(
        [row for row in episodes if row in own] == own[sum(row not in episodes for row in own) :]
        for own in held
    )
    assert all(any(part[-len(own) :] == own for part in dealt[0]) for own in kept)
