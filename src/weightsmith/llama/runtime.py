"""A GGUF file that is loaded in llama.cpp. Only the child process imports this."""

import ctypes
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeAlias

import llama_cpp as api
import numpy as np
from llama_cpp.llama_chat_format import Jinja2ChatFormatter

from weightsmith.core.dtypes import Array
from weightsmith.core.notes import note
from weightsmith.core.progress import tell
from weightsmith.llama.errors import Refusal
from weightsmith.llama.ggml import Node
from weightsmith.text.sampler import LENGTH, Step, Writer
from weightsmith.text.tokenizer import WINDOW, Tokenizer

# Given a node that is about to be computed, it may return a function to call once it has been.
Hook: TypeAlias = Callable[[Node], Callable[[Node], None] | None]

_TEXTS_AT_ONCE = 32  # which keeps a CPU's arithmetic busy
_SLOTS = 4  # the conversations that llama-server holds
_ERROR = 4  # ggml's level of a message


def _log(level: int, text: bytes, _: object) -> None:
    if level == _ERROR:
        os.write(2, text)


_LOG = api.llama_log_callback(_log)


class Runtime(Writer):
    def __init__(self, path: str, label: str, device: str | None, threads: int) -> None:
        api.llama_log_set(_LOG, ctypes.c_void_p())
        api.llama_backend_init()
        self._threads, self._offloads = threads, _offloads(device)
        settings = api.llama_model_default_params()
        settings.n_gpu_layers = -1 if self._offloads else 0
        if self._offloads and (number := (device or "").partition(":")[2]):
            settings.split_mode, settings.main_gpu = api.LLAMA_SPLIT_MODE_NONE, int(number)
        self._model = _checked(api.llama_model_load_from_file(os.fsencode(path), settings))
        super().__init__(label, _tokenizer_of(self._model))
        self._hook: Hook | None = None
        self._with_sums = False
        self._due: tuple[Callable[[Node], None], Node] | None = None
        self._failure: BaseException | None = None
        self._callback = api.ggml_backend_sched_eval_callback(self._on_node)
        self._batch = api.llama_batch_init(1, 0, 1)
        self._context: Any = None
        self._shape = 0, 0, 0
        self.graphs = 0  # that have been run. The next may have other nodes at the same addresses.
        self._has_encoder = bool(api.llama_model_has_encoder(self._model))
        self.has_logits = self._predicts()

    @contextmanager
    def hooked(self, hook: Hook, with_sums: bool = False) -> Iterator[None]:
        self._hook, self._with_sums = hook, with_sums
        try:
            yield
        finally:
            self._hook = None

    def run(self, tokens: Array, first: int = 0) -> Array:
        """Return one text's logits from position `first` on, or if it has none, all its hidden states."""
        self._clear(1, WINDOW, WINDOW)
        if not self.has_logits:
            return self._decode(tokens[None])
        if self._has_encoder:  # the decoder goes on where the encoder's half ends
            read, rest = np.array_split(tokens, 2)
            self._submit(api.llama_encode, read[None], 0, 0)
            start = api.llama_model_decoder_start_token(self._model)
            start = api.llama_vocab_bos(api.llama_model_get_vocab(self._model)) if start < 0 else start
            return self._decode(np.append(start, rest)[None], first=max(0, first - len(read) + 1))
        return self._decode(tokens[None], first=first)

    def run_together(self, texts: Array) -> None:
        """Take a causal model through all these texts in one graph, for a hook to see."""
        self._clear(len(texts), texts.shape[1], texts.size)
        self._submit(api.llama_decode, texts, 0, texts.shape[1] - 1)

    def _predicts(self) -> bool:
        """Say whether the model predicts tokens, which takes a cache. An embedder that has one pools."""
        settings = api.llama_context_default_params()
        settings.n_ctx = settings.n_batch = settings.n_ubatch = 32
        context = _checked(api.llama_init_from_model(self._model, settings))
        predicts = api.llama_get_memory(context) and api.llama_pooling_type(context) <= 0
        api.llama_free(context)
        return bool(predicts and api.llama_model_has_decoder(self._model))

    def _is_causal(self) -> bool:
        return self.has_logits and not self._has_encoder

    def _ready(self, tokens: int) -> AbstractContextManager[int]:
        return nullcontext(_TEXTS_AT_ONCE)

    def _start(self, rows: int) -> Step:
        self._clear(rows, LENGTH, rows)
        places = iter(range(LENGTH))
        return lambda ids: self._decode(ids, next(places))

    def _clear(self, rows: int, length: int, batch: int) -> None:
        """Have an empty context for so many texts, of which so many tokens run at once."""
        if self._shape != (rows, length, batch):
            api.llama_free(self._context)
            api.llama_batch_free(self._batch)
            self._batch = api.llama_batch_init(batch, 0, 1)
            settings = api.llama_context_default_params()
            settings.n_seq_max, settings.n_ctx = rows, rows * length
            settings.n_batch = settings.n_ubatch = batch
            settings.n_outputs_max = batch if rows == 1 else rows
            settings.n_threads = settings.n_threads_batch = self._threads
            settings.embeddings, settings.pooling_type = not self.has_logits, api.LLAMA_POOLING_TYPE_NONE
            settings.cb_eval, settings.op_offload = self._callback, self._offloads
            self._context = _checked(api.llama_init_from_model(self._model, settings))
            self._shape = rows, length, batch
        if memory := api.llama_get_memory(self._context):
            api.llama_memory_clear(memory, False)

    def _decode(self, texts: Array, place: int = 0, first: int = 0) -> Array:
        """Go on with each text from `place`, and return the outputs of its tokens from the `first` on."""
        only_encodes = self._has_encoder and not self.has_logits
        self._submit(api.llama_encode if only_encodes else api.llama_decode, texts, place, first)
        if self.has_logits:
            values, width = api.llama_get_logits(self._context), int(self.tokenizer.size)
        else:
            values, width = api.llama_get_embeddings(self._context), api.llama_model_n_embd_out(self._model)
        return np.ctypeslib.as_array(_checked(values), (texts[:, first:].size, width)).copy()

    def _submit(self, function: Callable[[Any, Any], int], texts: Array, place: int, first: int) -> None:
        batch = self._batch
        batch.n_tokens = texts.size
        for index, ((row, column), token) in enumerate(np.ndenumerate(texts)):
            batch.token[index], batch.pos[index], batch.logits[index] = token, place + column, column >= first
            batch.n_seq_id[index], batch.seq_id[index][0] = 1, row
        self.graphs += 1
        status = function(self._context, batch)
        if self._failure:
            raise self._failure
        _checked(status == 0)

    def _on_node(self, address: int, is_asking: bool, _: object) -> bool:
        """llama.cpp asks of each node whether to stop after it, and then calls again if it did."""
        if self._hook is None or self._failure:
            return not is_asking
        try:
            if is_asking:
                node = Node.at(address) or (Node.sum_at(address) if self._with_sums else None)
                self._due = (action, node) if node and (action := self._hook(node)) else None
                return self._due is not None
            assert self._due
            self._due[0](self._due[1])
        except BaseException as error:  # ctypes would print it and go on
            self._failure = error
        return not is_asking


def log_of_planning(path: str, context: int) -> str:
    """Return what llama.cpp says as it sets a model up as llama-server would, allocating nothing."""
    lines: list[bytes] = []

    def keep(level: int, text: bytes, data: object) -> None:
        lines.append(text)
        _log(level, text, data)

    api.llama_log_set(callback := api.llama_log_callback(keep), ctypes.c_void_p())
    api.llama_backend_init()
    loading, settings = api.llama_model_default_params(), api.llama_context_default_params()
    loading.no_alloc, loading.load_mode, loading.n_gpu_layers = True, api.LLAMA_LOAD_MODE_NONE, 0
    settings.n_ctx, settings.n_seq_max, settings.kv_unified, settings.swa_full = context, _SLOTS, True, False
    model = _checked(api.llama_model_load_from_file(os.fsencode(path), loading))
    _checked(api.llama_init_from_model(model, settings))
    api.llama_log_set(_LOG, ctypes.c_void_p())
    del callback
    return b"".join(lines).decode(errors="replace")


def _checked(result: Any) -> Any:
    if not result:
        raise Refusal
    return result


def _offloads(device: str | None) -> bool:
    if device in (None, "cpu"):
        return False
    if not (can := bool(api.llama_supports_gpu_offload())):
        lack = (
            "llama.cpp finds no GPU, and so runs on the CPU. For CUDA, install llama-cpp-python again with "
            "CMAKE_ARGS=-DGGML_CUDA=on."
        )
        tell(lack)
        note(lack)
    return can


def _tokenizer_of(model: Any) -> Tokenizer:
    vocabulary = api.llama_model_get_vocab(model)
    size, template = api.llama_vocab_n_tokens(vocabulary), api.llama_model_chat_template(model, None)

    def encode(text: str, framed: bool) -> list[int]:
        data = text.encode()
        ids = (api.llama_token * (4 * len(data) + 8))()
        return ids[: api.llama_tokenize(vocabulary, data, len(data), ids, len(ids), framed, True)]

    def chat(messages: list[Any], replies: bool) -> str:
        marks = api.llama_vocab_eos(vocabulary), api.llama_vocab_bos(vocabulary)
        end, start = (api.llama_vocab_get_text(vocabulary, x).decode() if x >= 0 else "" for x in marks)
        return Jinja2ChatFormatter(template.decode(), end, start, replies)(messages=messages).prompt

    return Tokenizer(
        encode=encode,
        chat=chat if template else None,
        size=size,
        ordinary=[
            x for x in range(size) if api.llama_vocab_get_attr(vocabulary, x) & api.LLAMA_TOKEN_ATTR_NORMAL
        ],
        ends={token for token in range(size) if api.llama_vocab_is_eog(vocabulary, token)},
        limits=[api.llama_model_n_ctx_train(model)],
    )
