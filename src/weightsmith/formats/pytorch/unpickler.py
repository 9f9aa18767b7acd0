"""A pickle machine that builds inert nodes, for protocols 0 to 5.

Python's own, even with its imports stubbed, hashes what a file tells it to and allocates what a file claims,
so that a few bytes can hang or crash it. It also holds every array in memory.
"""

import codecs
import pickle
import struct
from collections.abc import Callable
from functools import partial

from weightsmith.core.blob import Blob
from weightsmith.core.errors import UnfamiliarError
from weightsmith.core.limits import MAX_HEADER_BYTES, check_limit
from weightsmith.formats.pytorch.nodes import Global, Node, Object, Payload, damaged

# torch.save takes about 30 for a tensor.
MAX_INSTRUCTIONS = 25_000_000
_LONGEST_IN_MEMORY = 16 << 10
_LONGEST_LINE = 1 << 20
_STOP = pickle.STOP


class Unpickler:
    """Reads pickles that follow one another in a blob. `resolve` gives the node for a persistent id."""

    def __init__(self, blob: Blob, resolve: Callable[[Node], Node], offset: int = 0) -> None:
        self.stream = blob.stream()
        self.stream.seek(offset)
        self.instructions = 0
        self._blob = blob
        self._resolve = resolve
        self._text_bytes = 0
        self._stack: list[Node] = []
        self._marks: list[int] = []
        self._memo: dict[int, Node] = {}
        self._actions = self._constants() | self._containers() | self._objects() | self._bookkeeping()

    def load(self) -> Node:
        """Read the next pickle."""
        read, actions = self.stream.read, self._actions
        try:
            for count in range(self.instructions + 1, MAX_INSTRUCTIONS + 1):
                if (opcode := read(1)) == _STOP:
                    self.instructions = count
                    return self._stack.pop()
                actions[opcode]()
        except (LookupError, ValueError, TypeError, AttributeError, struct.error):
            # A missing operand, or one of the wrong type, fails in the action that takes it.
            raise damaged(self._blob.label, f"its pickle fails at byte {self.stream.tell():,}") from None
        finally:
            self._stack.clear()
            self._marks.clear()
            self._memo.clear()
        raise UnfamiliarError(
            f"{self._blob.label}: its pickle is past the limit of {MAX_INSTRUCTIONS:,} instructions. "
            "Save the tensors alone, or in several files."
        )

    def _constants(self) -> dict[bytes, Callable[[], object]]:
        push, line = self._stack.append, self._line
        u8, u16, u32, u64, i32, f64 = map(self._number, ("<B", "<H", "<I", "<Q", "<i", ">d"))
        return {
            pickle.NONE: partial(push, None),
            pickle.NEWTRUE: partial(push, True),
            pickle.NEWFALSE: partial(push, False),
            pickle.INT: lambda: push(int(line())),
            pickle.LONG: lambda: push(int(line().removesuffix(b"L"))),
            pickle.BININT: lambda: push(i32()),
            pickle.BININT1: lambda: push(u8()),
            pickle.BININT2: lambda: push(u16()),
            pickle.LONG1: lambda: push(self._sized(u8(), _integer)),
            pickle.LONG4: lambda: push(self._sized(u32(), _integer)),
            pickle.FLOAT: lambda: push(float(line())),
            pickle.BINFLOAT: lambda: push(f64()),
            pickle.STRING: lambda: push(_old_text(codecs.escape_decode(line()[1:-1])[0])),
            pickle.BINSTRING: lambda: push(self._sized(u32(), _old_text)),
            pickle.SHORT_BINSTRING: lambda: push(self._sized(u8(), _old_text)),
            pickle.UNICODE: lambda: push(line().decode("raw-unicode-escape")),
            pickle.BINUNICODE: lambda: push(self._sized(u32(), _text)),
            pickle.SHORT_BINUNICODE: lambda: push(self._sized(u8(), _text)),
            pickle.BINUNICODE8: lambda: push(self._sized(u64(), _text)),
            pickle.BINBYTES: lambda: push(self._sized(u32(), bytes)),
            pickle.SHORT_BINBYTES: lambda: push(self._sized(u8(), bytes)),
            pickle.BINBYTES8: lambda: push(self._sized(u64(), bytes)),
            pickle.BYTEARRAY8: lambda: push(self._sized(u64(), bytes)),
        }

    def _containers(self) -> dict[bytes, Callable[[], object]]:
        push, pop, marked = self._stack.append, self._stack.pop, self._marked
        return {
            pickle.EMPTY_TUPLE: partial(push, ()),
            pickle.TUPLE: lambda: push(tuple(marked())),
            pickle.TUPLE1: lambda: push((pop(),)),
            pickle.TUPLE2: lambda: push((pop(-2), pop())),
            pickle.TUPLE3: lambda: push((pop(-3), pop(-2), pop())),
            pickle.EMPTY_LIST: lambda: push([]),
            pickle.LIST: lambda: push(marked()),
            pickle.APPEND: lambda: self._append([pop()]),
            pickle.APPENDS: lambda: self._append(marked()),
            pickle.EMPTY_SET: lambda: push([]),
            pickle.FROZENSET: lambda: push(marked()),
            pickle.ADDITEMS: lambda: self._append(marked()),
            pickle.EMPTY_DICT: lambda: push(Object()),
            pickle.DICT: self._dict,
            pickle.SETITEM: lambda: self._set([pop(-2), pop()]),
            pickle.SETITEMS: lambda: self._set(marked()),
        }

    def _objects(self) -> dict[bytes, Callable[[], object]]:
        push, pop, line = self._stack.append, self._stack.pop, self._line
        u8, u16, u32 = map(self._number, ("<B", "<H", "<I"))

        def named() -> Global:
            return Global(_old_text(line()), _old_text(line()))

        return {
            pickle.GLOBAL: lambda: push(named()),
            pickle.STACK_GLOBAL: lambda: push(Global(_checked(pop(-2), str), _checked(pop(), str))),
            pickle.EXT1: lambda: push(Global("copyreg", str(u8()))),
            pickle.EXT2: lambda: push(Global("copyreg", str(u16()))),
            pickle.EXT4: lambda: push(Global("copyreg", str(u32()))),
            pickle.REDUCE: lambda: push(Object(pop(-2), _checked(pop(), tuple))),
            pickle.NEWOBJ: lambda: push(Object(pop(-2), _checked(pop(), tuple))),
            pickle.NEWOBJ_EX: lambda: push(Object(pop(-3), (pop(-2), pop()))),
            pickle.INST: lambda: push(Object(named(), tuple(self._marked()))),
            pickle.OBJ: self._instance,
            pickle.BUILD: lambda: self._build(pop()),
            pickle.PERSID: lambda: push(self._resolve(_old_text(line()))),
            pickle.BINPERSID: lambda: push(self._resolve(pop())),
        }

    def _bookkeeping(self) -> dict[bytes, Callable[[], object]]:
        stack, memo, line = self._stack, self._memo, self._line
        push, put = stack.append, memo.__setitem__
        u8, u32, u64 = map(self._number, ("<B", "<I", "<Q"))
        return {
            pickle.PROTO: u8,
            pickle.FRAME: u64,
            pickle.READONLY_BUFFER: lambda: None,
            pickle.MARK: lambda: self._marks.append(len(stack)),
            pickle.POP: lambda: self._marks.pop() if self._marks[-1:] == [len(stack)] else stack.pop(),
            pickle.POP_MARK: self._marked,
            pickle.DUP: lambda: push(stack[-1]),
            pickle.GET: lambda: push(memo[int(line()[:10])]),
            pickle.BINGET: lambda: push(memo[u8()]),
            pickle.LONG_BINGET: lambda: push(memo[u32()]),
            pickle.PUT: lambda: put(int(line()[:10]), stack[-1]),
            pickle.BINPUT: lambda: put(u8(), stack[-1]),
            pickle.LONG_BINPUT: lambda: put(u32(), stack[-1]),
            pickle.MEMOIZE: lambda: put(len(memo), stack[-1]),
        }

    def _number(self, layout: str) -> Callable[[], Node]:
        read, size, unpack = self.stream.read, struct.calcsize(layout), struct.Struct(layout).unpack
        return lambda: unpack(read(size))[0]

    def _line(self) -> bytes:
        line = self.stream.readline(_LONGEST_LINE)
        if not line.endswith(b"\n"):
            raise ValueError
        return self._counted(line)[:-1]

    def _sized(self, size: int, convert: Callable[[bytes], Node]) -> Node:
        if size <= _LONGEST_IN_MEMORY:
            return convert(self._counted(self.stream.read(size)))  # if it is short, the next opcode fails
        offset = self.stream.tell()
        self._blob.require(offset, size)
        self.stream.seek(offset + size)
        return Payload(self._blob, offset, size)

    def _counted(self, data: bytes) -> bytes:
        self._text_bytes += len(data)
        check_limit(self._text_bytes, MAX_HEADER_BYTES, "pickle's size", self._blob.label)
        return data

    def _marked(self) -> list[Node]:
        mark = self._marks.pop()
        nodes = self._stack[mark:]
        del self._stack[mark:]
        return nodes

    def _append(self, items: list[Node]) -> None:
        target = self._stack[-1]
        (target if isinstance(target, list) else target.items).extend(items)

    def _dict(self) -> None:
        entries = self._marked()
        self._stack.append(Object())
        self._set(entries)

    def _set(self, entries: list[Node]) -> None:
        if len(entries) % 2:
            raise ValueError
        self._stack[-1].entries.extend(entries)

    def _instance(self) -> None:
        callee, *args = self._marked()
        self._stack.append(Object(callee, tuple(args)))

    def _build(self, state: Node) -> None:
        _checked(self._stack[-1], Object).state = state


def _checked(node: Node, kind: type) -> Node:
    if not isinstance(node, kind):
        raise TypeError
    return node


def _integer(data: bytes) -> int:
    return int.from_bytes(data, "little", signed=True)


def _text(data: bytes) -> str:
    return data.decode("utf-8", "surrogatepass")


def _old_text(data: bytes) -> str:
    """Decode a string of Python 2, which may be a name or raw bytes, so that neither is lost."""
    return data.decode("utf-8", "surrogateescape")
