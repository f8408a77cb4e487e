"""The bindings that are made from the headers, against what the C compiler makes of those."""

import ctypes
import re
from pathlib import Path

import pytest

from fpjit import _c
from fpjit._headers import Bindings, class_name

FACTS = (Path(__file__).parents[1] / "compatibility" / "interface.txt").read_text()


def facts(pattern):
    found = re.findall(f"^{pattern}$", FACTS, re.MULTILINE)
    assert found
    return found


def test_every_field_is_where_the_compiler_puts_it():
    paddings = {(s, field): int(n) for s, field, n in facts(r"padding after (\w+)\.(\w+) (\d+)")}
    for struct, field, offset in facts(r"field (\w+)\.(\w+): .* at (\d+)"):
        made = getattr(_c, class_name(struct))
        assert getattr(made, field).offset == int(offset), (struct, field)
        if made._fields_[0][0] == "size" and made._fields_[-1][0] == field:
            end = int(offset) + getattr(made, field).size + paddings.get((struct, field), 0)
            assert ctypes.sizeof(made) == end, struct
    for struct, size in facts(r"size (\w+) (\d+)"):
        assert ctypes.sizeof(getattr(_c, class_name(struct))) == int(size)


def test_every_constant_and_call_is_there():
    for name, value in facts(r"constant FPJIT_(?!SWEEP_)(\w+) (\d+)"):
        assert getattr(_c, name) == int(value)
    for name in facts(r"declared fpjit_(\w+): fpjit_status \(.*, fpjit_error \*\)"):
        assert callable(getattr(_c, name))
    assert len(facts(r"declared \w+: fpjit_status \(.*")) == len(
        facts(r"declared \w+: fpjit_status \(.*fpjit_error \*\)")
    )


def test_pointers_get_their_types():
    assert _c.graph_input.argtypes == [ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p]
    assert _c.graph_input.restype is ctypes.c_uint32
    assert _c.spec_text.restype is ctypes.c_char_p
    assert _c.sweep_tensor.argtypes[2] is ctypes.POINTER(ctypes.c_uint64)
    assert dict(_c.SweepOptions._fields_)["skip"] is ctypes.POINTER(ctypes.c_char_p)
    assert dict(_c.TuneOptions._fields_)["report"] is _c.CandidateCallback


def test_what_cannot_be_read_is_an_error():
    with pytest.raises(ImportError, match="extern int count"):
        Bindings().add_header("extern int count;", _c.library, _c.exception_of)
    with pytest.raises(KeyError, match="long"):
        Bindings().add_header("typedef struct s { long *a; } s;", _c.library, _c.exception_of)
