"""The rule that describes a user's text."""

import collections
import dataclasses
import enum
import functools
import pathlib
import random
import string
import types

import numpy as np
import pytest

from allranks.trace import privacy

SECRET = "hunter2"
TOKEN = "hf_madeUpToken0123456789"


@dataclasses.dataclass(frozen=True)
class Config:
    train: bool = True
    password: str = SECRET


class Choice(enum.StrEnum):
    FIRST = SECRET


class Talkative(int):
    def __repr__(self):
        return SECRET

    __str__ = __repr__


@pytest.mark.parametrize(
    ("value", "spelled"),
    [
        (SECRET, "a string of 7 characters"),
        (np.str_(SECRET), "a string of 7 characters"),
        ("", "an empty string"),
        (SECRET.encode(), "7 bytes"),
        (Config(), "Config(train=True, password=<7 characters>)"),
        ((1, [2.5, {"key": SECRET}]), "(1, [2.5, {'key': <7 characters>}])"),
        ({TOKEN: None}, "{<24 characters>: None}"),
        (frozenset([SECRET]), "frozenset(<7 characters>)"),
        (collections.namedtuple("Login", "user")(SECRET), "Login(user=<7 characters>)"),
        (pathlib.PurePosixPath("/", SECRET), "PurePosixPath(<8 characters>)"),
        (Choice.FIRST, "Choice.FIRST"),
        (types.SimpleNamespace(**{TOKEN: 1}, rate=np.float32(0.5)), "SimpleNamespace(rate=0.5)"),
        (functools.partial(print, SECRET), "partial()"),
        (np.array([SECRET]), "ndarray()"),
        (Talkative(), "Talkative()"),
        ((3,), "(3,)"),
        ((np.dtype("float32"), np.float32, len), "(float32, float32, len)"),
        (list(range(20)), "[0, 1, 2, 3, 4, 5, 6, 7, ...]"),
    ],
)
def test_a_value_is_spelled_without_its_text(value, spelled):
    assert privacy.spell(value) == spelled


@pytest.mark.parametrize(
    "path",
    ["grads['dense']['kernel']", "state.opt_state[0].mu['MultiHeadDotProductAttention_0']", "x[12345678]",
     "p['model.layers.10.self_attn.q_proj.weight']", "p['mlp/~/linear_1']", "p[('Conv2D', 3)]", "p['θ']", "w20240101",
     "p['Conv2DTranspose_0']", "p['LSTMCell']", "p['batchnorm1d']", "p['OptimizedLSTMCell_1']", "p['DECODER']",
     "[('x', '<f8')]", "[<flat index 0>]", ""],
)  # fmt: skip
def test_keys_that_are_names_stay_in_a_path(path):
    assert privacy.public_path(path) == path


@pytest.mark.parametrize(
    "key",
    [TOKEN, "ann@example.org", "it's ] p@ss", "9f86d081884c7d659a2feaa0c55ad015", "hf_QwErTyUiOpAsDfGhJkLzXcVbNmQw",
     "123e4567-e89b-12d3-a456-426614174000", "https://host/file?sig=abc", "x" * 30, "AKIAIOSFODNN7EXAMPLE"],
)  # fmt: skip
def test_other_keys_are_concealed(key):
    concealed = privacy.conceal(key)
    assert privacy.public_path(f"table[{key!r}]['bias']") == f"table[{concealed}]['bias']"
    assert privacy.public_path(f"table[(1, {key!r})]") == f"table[(1, {concealed})]"


@pytest.mark.parametrize("letters", [string.ascii_letters, string.ascii_letters + string.digits, "0123456789abcdef"])
def test_random_tokens_do_not_pass_for_names(letters):
    choices = random.Random(0).choices
    assert list(filter(privacy.is_name, ("hf_" + "".join(choices(letters, k=32)) for _ in range(2000)))) == []


def test_a_thread_keeps_only_a_plain_name():
    for name in ("Thread-1 (load_batches)", "ThreadPoolExecutor-0_3", ""):
        assert privacy.public_name(name) == name
    assert privacy.public_name(f"get {TOKEN}") == privacy.conceal(f"get {TOKEN}")


def test_an_instruction_loses_the_texts_of_its_attributes():
    line = 'custom-call(a), custom_call_target="my$call", backend_config={{key = "{0}", n = 1}}, frontend_attributes={{'
    line += 'note="{0}",mode="fast",_xla_send_recv_source_target_pairs="{{{{0,1}}}}"}}'
    assert privacy.public_instruction(line.format(TOKEN)) == line.format(privacy.conceal(TOKEN))


def test_a_key_is_concealed_also_as_an_attribute_or_cut_short():
    assert TOKEN[:20] not in privacy.public_path(f"table.{TOKEN}") + privacy.public_path(f"table['{TOKEN[:22]}")


def test_marks_become_versions_only_where_the_lengths_do_not_tell():
    texts = dict(enumerate([*map(privacy.marked, ["ab", "cd", "ab", "efg"]), "3"]))
    assert list(privacy.without_marks(texts).values()) == [
        *(f"a string of 2 characters (version {number})" for number in (1, 2, 1)),
        *("a string of 3 characters", "3"),
    ]


def test_a_guess_cannot_be_confirmed_by_a_mark(monkeypatch):
    monkeypatch.setattr(privacy, "_key", b"")
    pins = [f"{number:04}" for number in range(10_000)]
    assert [privacy.marked(pin) for pin in pins].count(privacy.marked("1234")) > 20
    privacy.use_key("of one cluster")
    stored = privacy.marked("1234")
    privacy.use_key("of the reader")
    assert stored not in map(privacy.marked, pins)
